"""Plain PyTorch jobs of many kinds, which import nothing from oomdoc: `python jobs.py NAME` prints one's peaks.

Each function below builds a job on the GPU and returns its step. No weights or data are downloaded.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 3
FP16, BF16 = torch.float16, torch.bfloat16
LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def training(model, compute_loss, autocast=None, optimizer=torch.optim.AdamW):
    """The usual step: clear the gradients, forward, backward, update."""
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad], lr=1e-5)
    scaler = torch.amp.GradScaler(enabled=autocast is FP16, init_scale=1.0)  # so low that no step is skipped

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            loss = compute_loss()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def classifier(name, shape, autocast=None, is_channels_last=False, is_tuned=False, is_compiled=False):
    from torchvision.models import get_model

    torch.backends.cudnn.benchmark = is_tuned
    model, images = get_model(name).cuda(), torch.randn(shape, device="cuda")
    if is_channels_last:
        model, images = model.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)
    labels = torch.zeros(len(images), dtype=torch.long, device="cuda")
    forward = torch.compile(model) if is_compiled else model
    return training(model, lambda: F.cross_entropy(forward(images), labels), autocast)


def segmenter(autocast=None):
    from torchvision.models.segmentation import deeplabv3_resnet50

    model, images = deeplabv3_resnet50(weights_backbone=None).cuda(), torch.randn(4, 3, 384, 384, device="cuda")
    labels = torch.zeros(4, 384, 384, dtype=torch.long, device="cuda")
    return training(model, lambda: F.cross_entropy(model(images)["out"], labels), autocast)


def detector():
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    model = fasterrcnn_resnet50_fpn(weights_backbone=None).cuda()
    images = [torch.rand(3, 600, 800, device="cuda") for _ in range(2)]
    boxes = torch.tensor([[20.0, 30, 300, 400], [200, 100, 700, 500]], device="cuda")
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 2], device="cuda")}] * 2
    return training(model, lambda: sum(model(images, targets).values()))


def upsampler(autocast=None):
    layers = []
    for width in (512, 256, 128, 64):
        layers += [nn.ConvTranspose2d(width, width // 2, 4, 2, 1), nn.BatchNorm2d(width // 2), nn.ReLU()]
    model, codes = nn.Sequential(*layers).cuda(), torch.randn(32, 512, 16, 16, device="cuda")
    return training(model, lambda: model(codes).mean(), autocast)


def recurrent(kind, autocast=None):
    model = kind(256, 512, num_layers=3, dropout=0.1, bidirectional=True).cuda()
    sequences = torch.randn(400, 64, 256, device="cuda")
    return training(model, lambda: model(sequences)[0].mean(), autocast)


def transcriber():
    model, features = nn.Linear(256, 1000).cuda(), torch.randn(800, 64, 256, device="cuda")
    labels = torch.ones(64 * 100, dtype=torch.int32)
    return training(model, lambda: F.ctc_loss(model(features).log_softmax(2), labels, [800] * 64, [100] * 64))


def spectral(side):
    model, fields = nn.Conv2d(32, 32, 1).cuda(), torch.randn(32, 32, side, side, device="cuda")
    return training(model, lambda: torch.fft.irfft2(torch.fft.rfft2(model(fields)) * 2, (side, side)).mean())


def graph_network():
    from torch_geometric.nn import GAT

    model, nodes = GAT(128, 256, num_layers=3, heads=4).cuda(), torch.randn(50_000, 128, device="cuda")
    edges = torch.randint(50_000, (2, 400_000)).cuda()
    return training(model, lambda: model(nodes, edges).mean())


def from_config(model_class, config_class, dtype=torch.float32, **settings):
    import transformers

    with torch.device("cuda"):
        return getattr(transformers, model_class)(getattr(transformers, config_class)(**settings)).to(dtype).train()


def tokens(batch, length):
    return torch.randint(5, 30000, (batch, length)).cuda()


def text_model(model_class, config_class, shape, autocast=None, is_compiled=False, **settings):
    model, text = from_config(model_class, config_class, **settings), tokens(*shape)
    forward = torch.compile(model) if is_compiled else model
    return training(model, lambda: forward(input_ids=text, labels=text).loss, autocast)


def llama(is_padded=False, is_checkpointed=False, optimizer=torch.optim.AdamW):
    model, text = from_config("LlamaForCausalLM", "LlamaConfig", BF16, **LLAMA), tokens(4, 1024)
    mask = torch.ones_like(text)
    if is_padded:
        mask[0, 700:] = 0
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    return training(model, lambda: model(text, mask, labels=text).loss, optimizer=optimizer)


def eight_bit_adam(weights, lr):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(weights, lr)


def quantized_llama(bits):
    """Its linear layers are quantised as they move to the GPU, as `from_pretrained` does it."""
    import bitsandbytes
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).to(BF16)
    kinds = {
        4: partial(bitsandbytes.nn.Linear4bit, compute_dtype=BF16, quant_type="nf4"),
        8: partial(bitsandbytes.nn.Linear8bitLt, has_fp16_weights=False),
    }
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            quantized = kinds[bits](layer.in_features, layer.out_features, bias=False)
            quantized.load_state_dict(layer.state_dict())
            model.model.set_submodule(name, quantized)
    setattr(model, f"is_loaded_in_{bits}bit", True)
    return model.cuda().train()


def lora(bits=None, is_prepared=False):
    import peft

    model = quantized_llama(bits) if bits else from_config("LlamaForCausalLM", "LlamaConfig", BF16, **LLAMA)
    if is_prepared:
        model = peft.prepare_model_for_kbit_training(model)
    model, text = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")), tokens(2, 1024)
    return training(model, lambda: model(text, labels=text).loss, BF16)


def generation(**settings):
    model, prompts = from_config("LlamaForCausalLM", "LlamaConfig", BF16, **LLAMA).eval(), tokens(16, 1024)
    return partial(model.generate, prompts, min_new_tokens=32, max_new_tokens=32, pad_token_id=0, **settings)


def whisper():
    model = from_config("WhisperForConditionalGeneration", "WhisperConfig")
    sounds, text = torch.randn(16, 80, 3000, device="cuda"), tokens(16, 128)
    return training(model, lambda: model(sounds, labels=text).loss, FP16)


def wav2vec2():
    model = from_config("Wav2Vec2Model", "Wav2Vec2Config", layerdrop=0.0, mask_time_prob=0.0)
    sounds = torch.randn(4, 160_000, device="cuda")
    return training(model, lambda: model(sounds).last_hidden_state.mean(), FP16)


def diffusion_lora(is_checkpointed=False):
    """Stable Diffusion 1.5's UNet at 512 pixels."""
    import diffusers
    import peft

    with torch.device("cuda"):
        model = diffusers.UNet2DConditionModel(cross_attention_dim=768).to(BF16).requires_grad_(False)
        latents, text = torch.randn(4, 4, 64, 64), torch.randn(4, 77, 768)
    model.add_adapter(peft.LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v"]))
    if is_checkpointed:
        model.enable_gradient_checkpointing()
    return training(model, lambda: F.mse_loss(model(latents, 10, text).sample.float(), latents), BF16)


def image_decoder():
    """Stable Diffusion's VAE, making two images of 768 pixels."""
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = diffusers.AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
    model, latents = model.half().cuda(), torch.randn(2, 4, 96, 96, dtype=FP16, device="cuda")
    return torch.no_grad()(partial(model.decode, latents))


IMAGES = (32, 3, 224, 224)
CLASSIFIERS = (
    "resnet50",
    "vgg16",
    "densenet121",
    "resnext50_32x4d",
    "regnet_y_3_2gf",
    "convnext_tiny",
    "efficientnet_b0",
    "mobilenet_v3_large",
    "vit_b_16",
    "swin_t",
)
GPT2 = ("GPT2LMHeadModel", "GPT2Config", (4, 1024))
EXPERTS = LLAMA | {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
JOBS = {
    "gpt2-compiled": partial(text_model, *GPT2, BF16, is_compiled=True, n_layer=4),
    "resnet18-compiled": partial(classifier, "resnet18", (128, 3, 224, 224), FP16, is_compiled=True),
    **{f"{name}-fp32": partial(classifier, name, IMAGES) for name in CLASSIFIERS},
    **{f"{name}-fp16": partial(classifier, name, IMAGES, FP16) for name in CLASSIFIERS},
    "resnet50-channels-last": partial(classifier, "resnet50", IMAGES, BF16, is_channels_last=True),
    "regnet-channels-last": partial(classifier, "regnet_y_3_2gf", IMAGES, FP16, is_channels_last=True),
    "resnet50-batch-1": partial(classifier, "resnet50", (1, 3, 224, 224)),
    "convnext-batch-1": partial(classifier, "convnext_base", (1, 3, 224, 224), FP16),
    "video-fp32": partial(classifier, "r3d_18", (8, 3, 16, 112, 112)),
    "video-fp16": partial(classifier, "r3d_18", (8, 3, 16, 112, 112), FP16),
    "deeplab-fp32": segmenter,
    "deeplab-fp16": partial(segmenter, FP16),
    "faster-rcnn": detector,
    "upsampler-fp32": upsampler,
    "upsampler-fp16": partial(upsampler, FP16),
    "lstm-fp32": partial(recurrent, nn.LSTM),
    "lstm-fp16": partial(recurrent, nn.LSTM, FP16),
    "gru-fp32": partial(recurrent, nn.GRU),
    "ctc": transcriber,
    "fft-256": partial(spectral, 256),
    "fft-257": partial(spectral, 257),
    "graph-attention": graph_network,
    "bert-fp32": partial(text_model, "BertForMaskedLM", "BertConfig", (8, 512)),
    "bert-fp16": partial(text_model, "BertForMaskedLM", "BertConfig", (8, 512), FP16),
    "gpt2-bf16": partial(text_model, *GPT2, BF16),
    "t5-bf16": partial(text_model, "T5ForConditionalGeneration", "T5Config", (8, 512), BF16, decoder_start_token_id=0),
    "experts-bf16": partial(text_model, "MixtralForCausalLM", "MixtralConfig", (2, 1024), dtype=BF16, **EXPERTS),
    "llama": llama,
    "llama-padded": partial(llama, is_padded=True),
    "llama-checkpointed": partial(llama, is_checkpointed=True, optimizer=partial(torch.optim.AdamW, fused=True)),
    "llama-8-bit-adam": partial(llama, optimizer=eight_bit_adam),
    "lora": lora,
    "qlora": partial(lora, bits=4),
    "qlora-prepared": partial(lora, bits=4, is_prepared=True),
    "lora-8-bit": partial(lora, bits=8),
    "generate": generation,
    "generate-beams": partial(generation, num_beams=4),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "diffusion-lora": diffusion_lora,
    "diffusion-lora-checkpointed": partial(diffusion_lora, is_checkpointed=True),
    "image-decoder": image_decoder,
    # cuDNN's tuning takes what is free, so these must have the card to themselves.
    "resnet50-tuned": partial(classifier, "resnet50", IMAGES, is_tuned=True),
    "efficientnet-tuned": partial(classifier, "efficientnet_b0", IMAGES, FP16, is_tuned=True),
}


def peaks(name):
    """Run a job, and return its allocated and reserved peaks. A tuned job's first step, the tuning, does not count."""
    torch.manual_seed(0)
    step = JOBS[name]()
    for index in range(STEPS):
        step()
        torch.cuda.synchronize()
        if index == 0 and torch.backends.cudnn.benchmark:
            torch.cuda.reset_peak_memory_stats()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


if __name__ == "__main__":
    print(sys.argv[1], *peaks(sys.argv[1]), sep=",")
