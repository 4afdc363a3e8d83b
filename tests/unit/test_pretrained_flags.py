"""Lists of cards, the flags for pretrained models, and how their code to paste is put together."""

import pytest

from oomdoc.fixes.code import Code, Stage, joined, once
from oomdoc.record.cards import suggested_cards
from oomdoc.record.options import Options
from oomdoc.search.cards import split_cards


@pytest.mark.parametrize(
    ("typed", "first", "further"),
    [("T4", "T4", []), ("t4, 4090,H100,T4", "T4", ["RTX 4090", "H100"]), ("4090,", "RTX 4090", []), (None, None, [])],
)
def test_the_first_card_leads(typed, first, further):
    options, cards = split_cards(Options(gpu=typed))
    assert (options.gpu, [card.name for card in cards]) == (first, further)


@pytest.mark.parametrize("typed", ["all", "T4,ALL"])
def test_all_is_every_common_card_once(typed):
    options, cards = split_cards(Options(gpu=typed))
    assert sorted([options.gpu, *(card.name for card in cards)]) == sorted(card.name for card in suggested_cards())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--gpu T4,cuda:0", "simulated"),
        ("--gpu T4,4095", "4095"),
        ("--gpu ,", "T4,4090"),
        ("--gpu T4,4090 --free 3GiB", "one card"),
        ("--lora 0", "--lora 0"),
        ("--lora-targets q_proj", "needs --lora"),
        ("--static-cache", "needs --generate"),
        ("--quantize int4", "nf4"),
        ("--quantize nf4 --fsdp 2", "exclude"),
        ("--generate 8 --chunked-loss", "for training"),
        ("--generate 8 --engine portable", "cannot measure --generate"),
        ("--lora 8 --engine portable", "cannot measure --lora"),
        ("--image-size 1x2x3", "--image-size"),
    ],
)
def test_a_bad_flag_is_refused_by_name(oomdoc, flags, named):
    done = oomdoc("probe", "hf:model", *flags.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr


def test_joined_code_loads_once_and_in_a_scripts_order():
    as_it_is = {"library": "transformers", "model_class": "Net", "source": '"name"', "dtype": "float32"}
    parts = [
        once("make_optimizer()", stage=Stage.OPTIMIZER),
        Code(loading={**as_it_is, "cast_to": "float16"}),
        once("add_adapters()", stage=Stage.ADAPTERS),
        Code(loading={**as_it_is, "quantization": "int8"}),
    ]
    code = str(joined(parts))
    assert code.count("from_pretrained") == 1 and "torch.float16" in code and "load_in_8bit" in code
    assert code.index("from_pretrained") < code.index("add_adapters") < code.index("make_optimizer")
