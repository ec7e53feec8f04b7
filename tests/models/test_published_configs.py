"""Published configs are read as their authors mean them, with the defaults that they leave out."""

import json

import pytest

from kvrelay.models.config import read_end_tokens, read_spec
from kvrelay.models.shape import read_shape
from kvrelay.models.tensor_parallel import valid_degrees
from tests.support.published import CONFIGS

# Each model has its billions of text weights, its context length, its RoPE frequencies, and its windows in turn.
# A recurrent layer has "state" for a window.
HYBRID = ["state", "state", "state", None]
EXPECTED = {
    "Qwen3-30B-A3B": (30.5, 40_960, 64, [None]),
    "Mixtral-8x7B": (46.7, 32_768, 64, [None]),
    "gpt-oss-20b": (20.9, 131_072, 32, [128, None]),
    "gemma-3-270m": (0.268, 32_768, 128, [*[512] * 5, None]),
    "gemma-3-1b": (1.0, 32_768, 128, [*[512] * 5, None]),
    "gemma-3-4b": (3.88, 131_072, 128, [*[1024] * 5, None]),
    "gemma-3-27b": (27.0, 131_072, 64, [*[1024] * 5, None]),
    "Qwen3-Next-80B-A3B": (79.7, 262_144, 32, HYBRID),
    "Qwen3.5-0.8B": (0.752, 262_144, 32, HYBRID),
    "Qwen3.5-27B": (26.9, 262_144, 32, HYBRID),
    "Qwen3.5-35B-A3B": (34.7, 262_144, 32, HYBRID),
    "DeepSeek-V2-Lite": (15.7, 163_840, 32, [None]),
    "DeepSeek-V3": (671, 163_840, 32, [None]),
    "Brumby-14B": (14.8, 32_768, 64, ["state"]),
}


def spec_of(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return read_spec(folder)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_model_is_tuned_and_divides_over_the_usual_degrees(tmp_path, name):
    spec, (billions, positions, frequencies, pattern) = spec_of(tmp_path, name), EXPECTED[name]
    assert read_shape(CONFIGS[name]).weights == pytest.approx(billions * 1e9, rel=0.005)
    assert (spec.max_positions, len(spec.rotary.frequencies)) == (positions, frequencies)
    windows = ["state" if layer.recurrent else layer.window for layer in spec.layers]
    assert windows == (pattern * len(windows))[: len(windows)]
    usual = {degree for degree in (2, 4, 8) if degree <= spec.heads}
    assert usual <= set(valid_degrees(spec)) & set(valid_degrees(spec, expert_parallel=True))


def test_gemma_3_4b_gets_the_defaults_that_its_config_leaves_out(tmp_path):
    spec = spec_of(tmp_path, "gemma-3-4b")
    assert (spec.heads, spec.kv_heads, spec.head_dim, spec.vocab_size) == (8, 4, 256, 262_208)
    assert spec.tied_embedding
    assert spec.rotary.frequencies[64] == pytest.approx(1e6**-0.5 / 8)
    assert spec.window_rotary.frequencies[64] == pytest.approx(1e4**-0.5)
    assert read_end_tokens(tmp_path) == {1, 106}


def test_gpt_oss_has_the_format_that_its_config_publishes(tmp_path):
    assert spec_of(tmp_path, "gpt-oss-20b").quantization.label == "mxfp4, groups of 32"
