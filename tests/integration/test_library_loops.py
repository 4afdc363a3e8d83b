"""Loops inside transformers and diffusers are shortened, and show the peak of the same job run whole."""

import functools

import forking
import pytest

pytestmark = pytest.mark.virtual

GENERATE = """
import torch, transformers
config = transformers.{config}
model = transformers.{kind}.from_config(config).cuda().eval()
calls = []
model.get_output_embeddings().register_forward_hook(lambda *_: calls.append(0))
prompt = torch.ones(64, 5, dtype=torch.long, device="cuda")
text = model.generate(prompt, attention_mask=prompt, max_new_tokens=250, {settings})
assert len(getattr(text, "sequences", text)[0]) >= 250
assert len(calls) {count}, len(calls)
"""
SIZES = "hidden_size=256, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4"
LLAMA = f"LlamaConfig(vocab_size=2000, {SIZES})"
T5 = "T5Config(vocab_size=2000, d_model=64, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)"
GENERATIONS = {
    "sampling": (LLAMA, "AutoModelForCausalLM", "do_sample=True"),
    "sliding window": (f"MistralConfig(vocab_size=2000, sliding_window=100, {SIZES})", "AutoModelForCausalLM", ""),
    "encoder and decoder": (T5, "AutoModelForSeq2SeqLM", ""),
    "scores that are kept": (LLAMA, "AutoModelForCausalLM", "return_dict_in_generate=True, output_scores=True"),
}
DENOISE = """
import torch, diffusers
blocks = dict(block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",))
unet = diffusers.UNet2DModel(64, layers_per_block=1, add_attention=False, **blocks)
calls, kept = [], []
unet.register_forward_hook(lambda _, __, output: calls.append(0) or {keeping})
diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to("cuda")(batch_size=16, num_inference_steps=30)
if len(calls) {count}:
    raise RuntimeError(f"{{len(calls)}} steps were run")
"""


def fitted(oomdoc):
    flags = ("--gpu", "T4", "--no-search", "--no-fixes")
    return oomdoc("fit", *flags, "job.py", record=True, libraries=forking.LIBRARIES).record


@pytest.mark.parametrize("name", GENERATIONS)
def test_generation_takes_as_much_as_when_every_token_is_run(oomdoc, write, name):
    pytest.importorskip("transformers")
    config, kind, settings = GENERATIONS[name]
    script = functools.partial(GENERATE.format, config=config, kind=kind, settings=settings)
    write("job.py", script(count="== 250"))
    whole = oomdoc("run", "--gpu", "T4", "job.py", record=True, libraries=forking.LIBRARIES).record
    write("job.py", script(count="== 250" if "output_scores" in settings else "< 250"))
    record = fitted(oomdoc)
    assert record["coverage"]["reached_end"] and not record["coverage"]["unseen"], record["coverage"]
    assert record["peak"]["tensor_bytes"] == pytest.approx(whole["peak"]["tensor_bytes"], rel=0.01)


@pytest.mark.parametrize(("keeping", "wrong_count"), [("None", "> 8"), ("kept.append(output.sample)", "< 30")])
def test_denoising_steps_are_left_out_unless_each_keeps_more(oomdoc, write, keeping, wrong_count):
    pytest.importorskip("diffusers")
    write("job.py", DENOISE.format(keeping=keeping, count=wrong_count))
    record = fitted(oomdoc)
    assert record["coverage"]["reached_end"] and not record["coverage"]["unseen"], record["coverage"]


@pytest.mark.parametrize(("rows", "is_capped"), [(1000, True), (10**6, False)], ids=["small", "perhaps cached"])
def test_a_small_data_set_is_mapped_by_no_more_processes_than_there_are_cores(oomdoc, write, rows, is_capped):
    write("datasets/__init__.py", "")
    write("datasets/arrow_dataset.py", """
        class Dataset(list):
            def map(self, function, num_proc=None):
                return num_proc
    """)  # fmt: skip
    write("job.py", f"""
        import os, torch
        from datasets.arrow_dataset import Dataset
        processes = Dataset(range({rows})).map(str, num_proc=5000)
        assert 2 <= processes and (processes <= max(2, os.cpu_count())) == {is_capped}, processes
        torch.nn.Linear(4, 4).cuda()(torch.ones(4).cuda()).sum().backward()
    """)  # fmt: skip
    assert oomdoc("fit", "--gpu", "T4", "--no-search", "--no-fixes", "job.py").returncode == 0
