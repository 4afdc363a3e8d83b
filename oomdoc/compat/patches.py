"""Everything of another package's that oomdoc replaces, and the one way to replace it. Imports torch on use."""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oomdoc.compat.imports import after_import

Undo = contextlib.ExitStack  # close it, or use it in a `with`; a patch whose undo is dropped stays

_in_force: list[Undo] = []


@dataclass(frozen=True)
class Point:
    """An attribute of another package's that oomdoc may replace. Its owner is looked up only when it is used."""

    owner: str  # `module`, or `module:object`
    name: str

    @property
    def is_imported(self) -> bool:
        return self.owner.partition(":")[0] in sys.modules

    def get(self) -> Any:
        return getattr(pkgutil.resolve_name(self.owner), self.name)

    def set(self, replacement: Any) -> Undo:
        """Replace the attribute, or add it, until the result is closed."""
        owner = pkgutil.resolve_name(self.owner)
        undo = Undo()
        if hasattr(owner, self.name):
            undo.callback(setattr, owner, self.name, getattr(owner, self.name))
        else:
            undo.callback(delattr, owner, self.name)
        setattr(owner, self.name, replacement)
        _in_force.append(undo)
        undo.callback(_in_force.remove, undo)
        return undo

    def wrap(self, wrapper: Callable[..., Any]) -> Undo:
        """Replace the function with `wrapper`, which is called with the original and then with its arguments."""
        original = self.get()

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return self.set(functools.wraps(original)(wrapped))

    def wrap_on_import(self, wrapper: Callable[..., Any]) -> None:
        """Wrap the function for good, as `wrap` does, once its module has been imported: now, later or never.

        A name that this platform or this version of a library lacks is passed over.
        """
        module = self.owner.partition(":")[0]
        _waiting.setdefault(module, []).append((self, wrapper))
        if len(_waiting[module]) == 1:
            after_import(module, functools.partial(_wrap_waiting, module))


# By module, since each finder that waits for one slows every import.
_waiting: dict[str, list[tuple[Point, Callable[..., Any]]]] = {}


def _wrap_waiting(module: str) -> None:
    for point, wrapper in _waiting.pop(module):
        with contextlib.suppress(AttributeError, TypeError):  # it is missing, or belongs to a built-in type
            owner = pkgutil.resolve_name(point.owner)
            found = inspect.getattr_static(owner, point.name, None)
            if isinstance(found, classmethod | staticmethod):
                setattr(owner, point.name, type(found)(functools.partial(wrapper, found.__func__)))
            else:
                point.wrap(wrapper).pop_all()


def count() -> int:
    """How many patches are in force, for a later `undo_since`."""
    return len(_in_force)


def undo_since(earlier_count: int) -> None:
    """Undo the patches that were made since `count` gave that number, the newest first."""
    for undo in reversed(_in_force[earlier_count:]):
        undo.close()


# Following a job
MODULE_CALL = Point("torch.nn:Module", "__call__")
BACKWARD = Point("torch.autograd", "backward")
OPTIMIZER_READY = Point("torch.optim:Optimizer", "_patch_step_function")  # as one is made, copied or unpickled
RESET_PEAKS = Point("torch._C", "_cuda_resetPeakMemoryStats")
RECORD_HISTORY = Point("torch.cuda.memory", "_record_memory_history")
OUT_OF_MEMORY_INIT = Point("torch.cuda:OutOfMemoryError", "__init__")

# Loading a model
PARSE_ARGUMENTS = Point("argparse:ArgumentParser", "parse_known_args")
LOAD_STATE = Point("torch.nn:Module", "load_state_dict")
OPTIMIZER_INIT = Point("torch.optim:Optimizer", "__init__")
WEIGHT_DOWNLOADS = (
    Point("torch.hub", "load_state_dict_from_url"),
    Point("torch.utils.model_zoo", "load_url"),
    Point("torchvision.models._api", "load_state_dict_from_url"),
)

# Trying a whole script
MODULE_CODE = Point("importlib.machinery:SourceFileLoader", "get_code")
EXACT_TYPE_TESTS = (
    Point("yaml.representer:BaseRepresenter", "represent_data"),
    Point("ruamel.yaml.representer:BaseRepresenter", "represent_data"),
    Point("omegaconf.omegaconf", "_node_wrap"),
)
TORCH_SAVE = Point("torch", "save")
SAFETENSORS_SAVE = Point("safetensors.torch", "save_file")
LIGHTNING_SAVES = (
    Point("lightning.fabric.utilities.cloud_io", "_atomic_save"),
    Point("lightning_fabric.utilities.cloud_io", "_atomic_save"),
)
LOADER_INIT = Point("torch.utils.data:DataLoader", "__init__")
LOADER_ITERATOR = Point("torch.utils.data:DataLoader", "_get_iterator")
LOADER_INDICES = Point("torch.utils.data:DataLoader", "_index_sampler")
MAP_DATASET = Point("datasets.arrow_dataset:Dataset", "map")
REPLACE_PROCESS = (Point("os", "execv"), Point("os", "execve"))
RUN_CHILD = Point("multiprocessing.process:BaseProcess", "_bootstrap")
FORK_PROCESS = Point("multiprocessing.context:ForkProcess", "_Popen")
SPAWN_PROCESS = (
    Point("multiprocessing.context:SpawnProcess", "_Popen"),
    Point("multiprocessing.context:ForkServerProcess", "_Popen"),
)
PARSER_EXIT = Point("argparse:ArgumentParser", "exit")
FETCH_BATCH = Point("torch.utils.data._utils.fetch:_MapDatasetFetcher", "fetch")
FASTAI_LOADER = Point("fastai.data.load:DataLoader", "__init__")
TRAINER_SETTINGS = (Point("transformers.training_args:TrainingArguments", "__post_init__"),)
TRAINER_MICRO_BATCH = Point("transformers.trainer:Trainer", "training_step")
ACCELERATE_SETTINGS = (Point("accelerate.accelerator:Accelerator", "__init__"),)
LIGHTNING_SETTINGS = (
    Point("lightning.pytorch.trainer.trainer:Trainer", "__init__"),
    Point("pytorch_lightning.trainer.trainer:Trainer", "__init__"),
)
FABRIC_SETTINGS = (Point("lightning.fabric.fabric:Fabric", "__init__"),)
MODULE_INIT = Point("torch.nn:Module", "__init__")
ATTENTION_CALL = Point("torch.nn:MultiheadAttention", "_call_impl")  # TorchScript compiles `forward`, and not this
TRAINER_INIT = Point("transformers.trainer:Trainer", "__init__")
PIPELINE_PARTS = Point("diffusers.pipelines.pipeline_utils:DiffusionPipeline", "register_modules")
PIPELINE_MOVE = Point("diffusers.pipelines.pipeline_utils:DiffusionPipeline", "to")
CLIP_GRADIENTS = (
    Point("torch.nn.utils", "clip_grad_norm_"),
    Point("torch.nn.utils", "clip_grad_value_"),
    Point("torch.nn.utils.clip_grad", "_clip_grads_with_norm_"),  # for a script that imported the first by name
)


def wrap_iteration(kind: type, wrapper: Callable[[Callable[..., Any], Any], Any]) -> None:
    """Wrap `__iter__` of a loader's class, which may be the user's own, for good."""
    start = vars(kind)["__iter__"]
    kind.__iter__ = lambda loader: wrapper(start, loader)  # type: ignore[attr-defined]


def makes_own_inputs(trainer: Any) -> bool:
    """Whether a transformers Trainer is of a class that prepares a micro-batch in its own way."""
    return sum("_prepare_inputs" in vars(base) for base in type(trainer).__mro__) > 1


# A diffusers pipeline's loop
PIPELINE_PROGRESS_BAR = Point("diffusers.pipelines.pipeline_utils:DiffusionPipeline", "progress_bar")
PIPELINE_INTERRUPT = "_interrupt"

# transformers' `generate`, when it is greedy or samples
GENERATION_LOOP = Point("transformers.generation.utils:GenerationMixin", "_sample")
GENERATION_NEXT_INPUTS = Point("transformers.generation.utils:GenerationMixin", "_update_model_kwargs_for_generation")
GENERATION_IS_DONE = Point("transformers.generation.stopping_criteria:StoppingCriteriaList", "__call__")


def makes_own_next_inputs(model: Any) -> bool:
    """Whether a transformers model is of a class that passes more from token to token than the others do."""
    return sum(GENERATION_NEXT_INPUTS.name in vars(base) for base in type(model).__mro__) > 1


# One rank of several
DDP_SHAPE_CHECK = Point("torch.nn.parallel.distributed", "_verify_param_shape_across_processes")
STRIDED_SHARD_FLAGS = Point("torch.distributed.tensor._sharding_prop", "_propagate_use_strided_shard_flag")
PROPAGATE_SHARDING = Point(
    "torch.distributed.tensor._sharding_prop:ShardingPropagator", "propagate_op_sharding_non_cached"
)
START_PROCESS_GROUP = Point("torch.distributed", "init_process_group")
RENDEZVOUS = Point("torch.distributed.distributed_c10d", "rendezvous")
NEW_PROCESS_GROUP = Point("torch.distributed.distributed_c10d", "_new_process_group_helper")
DDP_INIT = Point("torch.nn.parallel:DistributedDataParallel", "__init__")
DDP_HOOKS = (
    Point("torch.nn.parallel:DistributedDataParallel", "register_comm_hook"),
    Point("torch.nn.parallel:DistributedDataParallel", "_register_builtin_comm_hook"),
)
CHOOSE_RESTORER = Point("torch.serialization", "_get_restore_location")
SPAWNERS = (Point("torch.multiprocessing", "spawn"), Point("torch.multiprocessing", "start_processes"))
LAUNCH_AGENT = Point("torch.distributed.launcher.api", "launch_agent")
DEEPSPEED_LOAD_KERNELS = Point("deepspeed.ops.op_builder.builder:OpBuilder", "load")

# from_pretrained without weights
TRANSFORMERS_FIND_WEIGHTS = Point("transformers.modeling_utils", "_get_resolved_checkpoint_files")
TRANSFORMERS_READ_WEIGHTS = Point("transformers.modeling_utils", "load_state_dict")
TRANSFORMERS_QUANTISE = Point("transformers.quantizers.base:HfQuantizer", "preprocess_model")
TRANSFORMERS_LOAD_WEIGHTS = Point("transformers.modeling_utils:PreTrainedModel", "_load_pretrained_model")
DIFFUSERS_FIND_WEIGHTS = Point("diffusers.models.modeling_utils", "_get_model_file")
DIFFUSERS_FIND_SHARDS = (
    Point("diffusers.models.modeling_utils", "_fetch_index_file"),
    Point("diffusers.models.modeling_utils", "_fetch_index_file_legacy"),
)
DIFFUSERS_READ_WEIGHTS = Point("diffusers.models.modeling_utils", "load_state_dict")
DIFFUSERS_QUANTISE = Point("diffusers.quantizers.base:DiffusersQuantizer", "preprocess_model")
DIFFUSERS_LOAD_WEIGHTS = Point("diffusers.models.modeling_utils:ModelMixin", "_load_pretrained_model")
DIFFUSERS_DOWNLOAD = Point("diffusers.pipelines.pipeline_utils", "snapshot_download")
DIFFUSERS_FIND_VARIANTS = Point("diffusers.pipelines.pipeline_utils", "_identify_model_variants")
TIMM_LOAD_WEIGHTS = Point("timm.models._builder", "load_pretrained")

# Simulating a card
NVML_DEVICE_COUNT = Point("torch.cuda", "_device_count_nvml")
LBFGS_GATHER = Point("torch.optim:LBFGS", "_gather_flat_grad")
INITIALISERS_THAT_READ = (Point("torch.nn.init", "_no_grad_trunc_normal_"), Point("torch.nn.init", "orthogonal_"))
TRANSFORMERS_CHOOSE_ATTENTION = Point(
    "transformers.modeling_utils:PreTrainedModel", "_check_and_adjust_attn_implementation"
)
TRANSFORMERS_REQUIRE_FLASH = Point("transformers.modeling_utils:PreTrainedModel", "_flash_attn_import_error")
TRANSFORMERS_HAS_HUB_KERNELS = Point("transformers.modeling_utils", "is_kernels_available")
TRANSFORMERS_IMPORT_FLASH = Point("transformers.modeling_flash_attention_utils", "_lazy_imports")

# The portable engine
RUN_BACKWARD = Point("torch.autograd", "_engine_run_backward")
COMPILE = Point("torch", "compile")
INDUCTOR_COMPILE_KERNEL = Point("torch._inductor.async_compile:AsyncCompile", "triton")
COMPILER_IS_OFF = Point("torch._dynamo:config", "disable")
CHECKPOINT_CHECKS = Point("torch.utils.checkpoint", "_allowed_determinism_checks_to_fns")
CLEAR_AUTOCAST_CACHE = Point("torch", "clear_autocast_cache")
CURRENT_ACCELERATOR = Point("torch.accelerator", "current_accelerator")
FLATTEN_RNN_WEIGHTS = Point("torch.nn:RNNBase", "flatten_parameters")
SET_DEVICE = Point("torch._C", "_cuda_setDevice")
START_CUDA = Point("torch.cuda", "_lazy_init")
DEVICE_SWITCHES = (Point("torch.cuda", "_exchange_device"), Point("torch.cuda", "_maybe_exchange_device"))


def cuda_function(name: str) -> Point:
    """The point for a public function of `torch.cuda`."""
    return Point("torch.cuda", name)


def draw(owner: str, name: str) -> Point:
    """The point for a function that gives random numbers, where it is defined or where a model's file imported it."""
    return Point(owner, name)
