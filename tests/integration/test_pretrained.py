"""Fine-tuning and serving models of transformers and diffusers, against plain programs and arithmetic."""

import json
import textwrap

import forking
import pytest
from virtual_process import on_card

from oomdoc.system.units import MIB

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.virtual

WIDTH, INNER, LAYERS, WORDS, CACHED = 512, 4096, 2, 16384, 128
TEXT = {
    "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "vocab_size": WORDS,
    "num_attention_heads": 8, "num_key_value_heads": 2, "dtype": "bfloat16",
}  # fmt: skip
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **TEXT}
LINEAR_WEIGHTS = LAYERS * WIDTH * (2 * WIDTH + 2 * CACHED + 3 * INNER)
OTHER_WEIGHTS = 2 * WORDS * WIDTH + (2 * LAYERS + 1) * WIDTH
ONCE = "--gpu 4090 --no-search --no-fixes"


@pytest.fixture
def probe(oomdoc, write):
    def run(config, flags, prefix="hf", record=True):
        write("model/config.json", json.dumps(config))
        return oomdoc("probe", f"{prefix}:model", *flags.split(), record=record, libraries=forking.LIBRARIES)

    return run


def needs(*libraries):
    """Without importing them, since bitsandbytes starts CUDA."""
    from importlib.util import find_spec

    return pytest.mark.skipif(not all(map(find_spec, libraries)), reason=f"needs {' and '.join(libraries)}")


def bytes_of(record, category):
    return next(each["bytes"] for each in record["categories"] if each["name"] == category)


@needs("bitsandbytes")
def test_a_config_sets_dtype_and_quantization_and_an_old_baseline_keeps_its_own(probe, oomdoc, write):
    bits = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config, flags = LLAMA | {"quantization_config": bits}, f"--inference --size 64 --batch 1 {ONCE}"
    record = probe(config, flags).record
    assert record["workload"]["parameters"] == LINEAR_WEIGHTS + OTHER_WEIGHTS
    scale_bytes = 4 * LINEAR_WEIGHTS // 64
    expected_bytes = LINEAR_WEIGHTS // 2 + scale_bytes + 2 * OTHER_WEIGHTS
    assert bytes_of(record, "parameters") == pytest.approx(expected_bytes, rel=0.01)

    del record["workload"]["follows_config"]
    baseline = write("old.json", json.dumps(record))
    oomdoc("check", "--update", "old.json", libraries=forking.LIBRARIES)
    updated = json.loads(baseline.read_text())
    assert bytes_of(updated, "parameters") == pytest.approx(4 * (LINEAR_WEIGHTS + OTHER_WEIGHTS), rel=0.01)


def test_another_quantization_is_refused_by_name(probe):
    done = probe(LLAMA | {"quantization_config": {"quant_method": "awq"}}, f"--inference {ONCE}", record=False)
    assert done.returncode == 2
    assert "awq" in done.stderr and "--quantize nf4" in done.stderr


@on_card("RTX 4090")
def train_plainly(folder, codes, expected):
    import gc
    import os

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    os.chdir(folder)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model")).save_pretrained("model")
    loop = """
        model.train()
        for _ in range(3):
            ids, labels = torch.randint(1000, (2, 1, 128), device="cuda")
            optimizer.zero_grad()
            output = model(input_ids=ids, labels=labels, use_cache=False)
            output.loss.backward()
            del output
            optimizer.step()
    """
    for code, expected_bytes in zip(codes, expected, strict=True):
        names = {"torch": torch, "os": os, "optimizer": None}
        if "from_pretrained" not in code:
            names["model"] = AutoModelForCausalLM.from_pretrained("model").cuda()
        adam = "optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)\n"
        code = code.replace("import bitsandbytes\n", f"{adam}import bitsandbytes\n")
        exec(f"{code}\nif not optimizer: {adam}" + textwrap.dedent(loop), names)
        assert torch.cuda.max_memory_allocated() == pytest.approx(expected_bytes, rel=0.02), code
        names.clear()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@needs("peft", "bitsandbytes")
def test_lora_comes_before_more_cards_and_the_code_gives_the_figure(probe, tmp_path):
    fixes = probe(LLAMA, "--size 128 --batch 1 --gpu 4090 --memory 617MiB --no-search").record["fixes"]
    assert fixes[0]["fits"] and "--lora" in fixes[0]["flags"] and "adapters" in fixes[0]["price"]
    chosen = [fixes[0], *(each for each in fixes[1:] if "--quantize" in each["flags"])]
    codes, expected = zip(*((each["code"], each["allocated_bytes"]) for each in chosen), strict=True)
    assert "BitsAndBytesConfig" in "".join(codes)
    train_plainly(folder=str(tmp_path), codes=codes, expected=expected)


@needs("peft", "bitsandbytes")
def test_adapters_and_their_optimizer_take_what_arithmetic_says(probe):
    flags = "--lora 32 --lora-targets up_proj --lora-targets down_proj --quantize int8 --optimizer adamw-8bit"
    record = probe(LLAMA, f"--size 64 --batch 1 {flags} {ONCE}").record
    adapters = LAYERS * 2 * 32 * (WIDTH + INNER)
    assert bytes_of(record, "optimizer") == pytest.approx(2 * adapters, rel=0.05)
    assert bytes_of(record, "parameters") == pytest.approx(LINEAR_WEIGHTS + 2 * OTHER_WEIGHTS + 4 * adapters, rel=0.02)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral"])
def test_the_chunked_loss_is_the_models_own(kind):
    import torch

    from oomdoc.fixes.chunked_loss import use_chunked_loss

    extras = {"gemma2": {"final_logit_softcapping": 0.1}, "mixtral": {"output_router_logits": True}}
    model, ids = tiny(kind, **extras.get(kind, {})), torch.randint(3, 50, (2, 300))
    labels = ids.masked_fill(ids < 10, -100)

    def loss_and_gradients():
        loss = model(input_ids=ids, labels=labels)[0]
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    usual = loss_and_gradients()
    use_chunked_loss(model)
    torch.testing.assert_close(loss_and_gradients(), usual)
    assert model(input_ids=ids, labels=labels).logits is None
    assert model.eval()(input_ids=ids, labels=labels).logits.shape[1] == 300


def test_the_chunked_loss_refuses_scaled_logits():
    import torch

    from oomdoc.fixes.chunked_loss import use_chunked_loss
    from oomdoc.system.errors import UsageError

    model, ids = tiny("granite", logits_scaling=8.0), torch.ones(1, 4, dtype=torch.int64)
    use_chunked_loss(model)
    with pytest.raises(UsageError, match="scales its logits"):
        model(input_ids=ids, labels=ids)


def tiny(kind, **settings):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50, "head_dim": 8}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, num_key_value_heads=2, **sizes, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@on_card("RTX 4090")
def generate_plainly(folder, expected_bytes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, eos_token_id=None)).cuda().eval()
    ids = torch.ones(64, 2, dtype=torch.int64, device="cuda")
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=60, do_sample=False)
    assert torch.cuda.max_memory_allocated() == pytest.approx(expected_bytes, rel=0.02)


def test_generation_peaks_as_every_token_in_turn_does(probe, tmp_path):
    config = LLAMA | {"num_key_value_heads": 8, "vocab_size": 1024}
    record = probe(config, f"--generate 60 --size 2 --batch 64 {ONCE}").record
    token_bytes = 2 * LAYERS * WIDTH * 2
    while_copying = 5 / 4  # one of its four tensors
    assert bytes_of(record, "kv_cache") == pytest.approx(64 * 61 * token_bytes * while_copying, rel=0.1)  # and padding
    assert record["peak"]["bytes_per_sample"] >= 61 * token_bytes
    generate_plainly(folder=str(tmp_path / "model"), expected_bytes=record["peak"]["allocated_bytes"])


def test_generating_past_the_last_position_names_the_limit(probe):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 1, "n_positions": 128}
    done = probe(config, f"{ONCE} --batch 1 --size 100 --generate 100", record=False)
    assert done.returncode == 3 and "takes 128 tokens in all" in done.stderr


def test_a_vision_language_model_is_given_its_image(probe):
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 2, "image_size": 224, "patch_size": 14}
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "image_token_index": 9000}
    config |= {"text_config": LLAMA, "vision_config": vision}
    record = probe(config, f"--size 300 --batch 1 {ONCE}").record
    assert f"pixel_values, as {(224 // 14) ** 2} of the tokens" in json.dumps(record["workload"])
    assert not record["workload"]["left_out"]
    text_only = probe(config, f"--size 300 --batch 1 --input input_ids=L:int64 {ONCE}").record
    assert "model.vision_tower" in text_only["workload"]["left_out"][0]["what"]


@needs("diffusers")
def test_a_diffusers_size_is_in_pixels(probe):
    config = {
        "_class_name": "UNet2DConditionModel", "block_out_channels": [32, 64], "cross_attention_dim": 32,
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "layers_per_block": 1,
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    }  # fmt: skip
    record = probe(config, f"--size 512x768 --batch 2 {ONCE}", prefix="diffusers").record
    assert record["workload"]["size"] == [512, 768]
    assert record["workload"]["input_bytes"] == 2 * 4 * 64 * 96 * 4


def test_each_card_of_a_list_says_what_it_says_alone(oomdoc, write):
    write("net.py", "from torch import nn\nnet = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 4, 1))")
    job = ["probe", "net.py", "--size", "512", "--batch", "32", "--no-search"]
    together = oomdoc(*job, "--gpu", "H100,1650", "--html", "page.html", record=True)
    alone = oomdoc(*job, "--gpu", "1650", record=True).record
    (row,) = together.record["ceilings"]["other_cards"]
    assert (together.returncode, together.record["device"]["name"]) == (0, "H100")
    assert (row["name"], row["fits"], row["fix"]["flags"]) == ("GTX 1650", False, alone["fixes"][0]["flags"])
    assert row["device_bytes"] == pytest.approx(alone["peak"]["device_bytes"], abs=MIB)
    assert row["fix"]["title"] in together.stdout and "Largest batch" not in together.stdout
