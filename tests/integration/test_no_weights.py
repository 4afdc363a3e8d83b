"""`from_pretrained` on the virtual GPU needs only configs."""

import hashlib
import http.server
import importlib.util
import json
import threading

import pytest
from forking import LIBRARIES

from oomdoc.system.units import MIB

pytestmark = pytest.mark.virtual

WIDTH, INNER, WORDS, LAYERS = 512, 2048, 4000, 2
LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": WIDTH, "intermediate_size": INNER,
    "vocab_size": WORDS, "num_hidden_layers": LAYERS, "num_attention_heads": 8, "tie_word_embeddings": True,
    "torch_dtype": "bfloat16", "eos_token_id": None,
}  # fmt: skip
IN_MATRICES = LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
PARAMETERS = IN_MATRICES + WORDS * WIDTH + (2 * LAYERS + 1) * WIDTH
COMMIT = "1" * 40


def needs(*names):
    return pytest.mark.skipif(not all(map(importlib.util.find_spec, names)), reason=f"needs {', '.join(names)}")


def categories(record):
    return {each["name"]: each["bytes"] for each in record["categories"]}


def generate(oomdoc, write, loading, config=LLAMA):
    write("llama/config.json", json.dumps(config))
    write("llama/model.safetensors", "version https://git-lfs.github.com/spec/v1")
    write(
        "generate.py",
        f"""
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("llama", {loading})
        model.generate(torch.ones(4, 256, dtype=torch.long, device="cuda"), max_new_tokens=6, do_sample=False)
        """,
    )
    done = oomdoc("run", "generate.py", record=True, libraries=LIBRARIES)
    assert done.returncode == 0, done.stderr
    return done


@needs("transformers", "accelerate")
def test_a_generation_has_its_weights_its_cache_and_no_spike(oomdoc, write, tmp_path):
    done = generate(oomdoc, write, 'device_map="cuda"')
    parts = categories(done.record)
    assert done.record["workload"]["parameters"] == PARAMETERS
    assert parts["parameters"] == pytest.approx(2 * PARAMETERS, rel=0.03)
    assert parts["kv_cache"] == LAYERS * 2 * 4 * 256 * WIDTH * 2
    assert not done.record["findings"]
    assert "No weights were read for llama" in done.stdout
    assert sorted(each.name for each in (tmp_path / "llama").iterdir()) == ["config.json", "model.safetensors"]


@needs("transformers", "accelerate")
def test_offloaded_layers_count_as_host_bytes_and_nothing_goes_to_disk(oomdoc, write):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0)
    done = generate(oomdoc, write, f"device_map={places | {'model.layers.0': 'cpu', 'model.layers.1': 'disk'}}")
    assert done.record["peak"]["host_bytes"] == 2 * (IN_MATRICES + 2 * LAYERS * WIDTH)
    assert "offloaded or paged" in done.stdout
    assert not done.record["run"]["diverted_files"]


@needs("transformers", "accelerate", "bitsandbytes")
def test_a_quantised_checkpoint_is_packed_and_counted_whole(oomdoc, write):
    nf4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    record = generate(oomdoc, write, "", {**LLAMA, "quantization_config": nf4}).record
    assert record["workload"]["parameters"] == PARAMETERS
    packed_bytes = IN_MATRICES // 2 + IN_MATRICES // 64 * 4 + 2 * WORDS * WIDTH
    assert categories(record)["parameters"] == pytest.approx(packed_bytes, rel=0.03)


@needs("transformers", "timm")
def test_a_model_file_is_probed_without_weights_or_the_memory_for_them(oomdoc, write):
    write("llama/config.json", json.dumps({**LLAMA, "vocab_size": 2**20}))
    write(
        "model.py",
        """
        import psutil, timm, torch, transformers

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.eyes = timm.create_model("resnet10t", pretrained=True, num_classes=0)
                before_bytes = psutil.Process().memory_info().rss
                self.words = transformers.AutoModel.from_pretrained("llama").float()
                assert psutil.Process().memory_info().rss - before_bytes < 2**28

            def forward(self, images):
                return self.words(inputs_embeds=self.eyes(images)[:, None]).last_hidden_state
        """,
    )
    flags = ["--input", "3x64x64", "--inference", "--no-search", "--no-fixes", "--gpu", "3090"]
    done = oomdoc("probe", "model.py", *flags, record=True, libraries=LIBRARIES)
    assert categories(done.record)["parameters"] == pytest.approx(2048 * MIB, rel=0.04)


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the Hugging Face Hub as loading needs."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        repo, _, name = path.strip("/").replace(COMMIT, "main").partition("/resolve/main/")
        if name:
            self.server.asked.append(name)
            content = self.server.repos[repo].get(name)
        else:
            repo = "/".join(path.split("/")[3:5])
            names = list(self.server.repos[repo])
            listing = [{"type": "file", "path": each, "size": 1, "oid": COMMIT} for each in names]
            for each in listing:
                each["size"] = len(json.dumps(self.server.repos[repo][each["path"]]))
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": each} for each in names]}
            content = listing if "/tree/" in path else info
        body = json.dumps(content).encode()
        self.send_response(404 if content is None else 200)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for header in (headers | ({"X-Error-Code": "EntryNotFound"} if content is None else {})).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@needs("transformers", "diffusers", "accelerate")
def test_hub_names_fetch_configs_alone(oomdoc, write, tmp_path):
    unet = {
        "_class_name": "UNet2DModel", "sample_size": 8, "block_out_channels": [128], "layers_per_block": 1,
        "down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"],
    }  # fmt: skip
    parts = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    hub.asked, hub.repos = [], {"some/llama": {"config.json": LLAMA, "model.safetensors": "weights"}}
    hub.repos["some/painter"] = {
        "model_index.json": {"_class_name": "DDPMPipeline", **parts},
        "scheduler/scheduler_config.json": {"_class_name": "DDPMScheduler"},
        "unet/config.json": unet,
        "unet/diffusion_pytorch_model.fp16.safetensors": "weights",
    }
    write(
        "load.py",
        """
        import transformers.modeling_utils  # halfway through, this imports torch
        import diffusers, torch
        words = transformers.AutoModelForCausalLM.from_pretrained("some/llama").cuda()
        pipeline = diffusers.DiffusionPipeline.from_pretrained("some/painter", variant="fp16", torch_dtype=torch.half)
        pipeline.to("cuda").unet(torch.randn(1, 3, 8, 8).half().cuda(), 1)
        alone = diffusers.UNet2DModel.from_pretrained("some/painter", subfolder="unet").cuda()
        print(pipeline.unet.dtype, alone.dtype, diffusers.UNet2DModel.from_config(alone.config).num_parameters())
        """,
    )
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
    environment |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "home/hub")}
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    try:
        done = oomdoc("run", "load.py", record=True, cold=True, env=environment)
    finally:
        hub.shutdown()
        hub.server_close()
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"torch.float16 torch.float32 {done.record['workload']['parameters']}\n")
    assert done.record["workload"]["models"] == [{"name": "LlamaForCausalLM", "parameters": PARAMETERS}]
    assert "unet/config.json" in hub.asked
    assert not [name for name in hub.asked if name.endswith((".safetensors", ".bin"))]
    assert not list(tmp_path.rglob("*.safetensors"))
