import pytest

from kvrelay.errors import SetupError
from kvrelay.settings import keys_from_environment, load_settings, split_key

FILE = "model: from-file\nprefill: 2\ndecode: 2\npool-tokens: 64\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch, encoding):
    (tmp_path / "serve.yaml").write_text(FILE, encoding, newline="\r\n")
    monkeypatch.setenv("KVRELAY_PREFILL", "3")
    monkeypatch.setenv("KVRELAY_DECODE", "3")
    settings = load_settings({"prefill": 0}, tmp_path / "serve.yaml")
    assert (settings.model, settings.prefill, settings.decode, settings.pool_tokens) == ("from-file", 0, 3, 64)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "name a model"),
        ("- a", "must map settings"),
        ("model: [", "line 1"),
        ("model: m\nprefil: 1", "sets prefil, which is not one of"),
        ("model: m\ndecode: 0", "decode: .* not 0"),
        ("model: m\ndtype: int4", "dtype: .*'bfloat16'"),
        ("model: m\nlink_limit: 200", "link_limit: should be a rate such as 200Mbit"),
        ("model: m\ntpot_slo: 0ms", "tpot_slo: .*greater than 0"),
        ("model: m\nhost: 0.0.0.0", "--allow-anonymous"),
        ("model: m\nhost: 0.0.0.0\noperator_key: k", "--allow-anonymous"),
        ("model: m\nhost: 0.0.0.0\napi_key: k", "in the clear; add --tls-cert .* --allow-plaintext"),
        ("model: m\nhost: '::'\nallow_anonymous: true", "in the clear"),
        ("model: m\napi_key: a\napi-key: b", "sets api_key more than once"),
        ("model: m\napi_key: ['a:k', 'b:k']", "listed twice"),
        ("model: m\napi_key: 'a:'", "not empty"),
        ("model: m\napi_key: 'operator:k'", "not anonymous or operator"),
        ("model: m\ntls_key: key.pem", "needs --tls-cert"),
        ("model: m\ndetach: true", "needs --ray-address"),
        ("model: m\ngateways: 2", "needs --detach"),
        ("model: m\nlora_modules: ./sql", "lora_modules: ./sql needs a folder .* NAME=PATH"),
        ("model: m\nlora_modules: [a=x, a=y]", "lora_modules: names a more than once"),
        ("model: m\nlora_modules: {a: [x]}", "lora_modules: a needs a folder"),
        ("model: m\nlora_modules: [{name: a, path: x, rank: 8}]", "should have the keys name and path"),
        ("model: m\nlora_modules: m=x", "m is the base model's name"),
        ("model: m\nserved_model_name: s\nlora_modules: s=x", "s is the base model's name"),
        ("model: m\nlora_modules: my adapter=x", "an adapter's name should be"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, content, problem):
    (tmp_path / "serve.yaml").write_text(content)
    with pytest.raises(SetupError, match=problem):
        load_settings({}, tmp_path / "serve.yaml")


@pytest.mark.parametrize("line", ["api_key: [team: hush]", "api_key: 'hush hush'", "api_key: [hush", "api_key: *hush"])
def test_an_error_never_shows_a_key(tmp_path, line):
    (tmp_path / "serve.yaml").write_text(f"model: m\n{line}\n")
    with pytest.raises(SetupError) as refusal:
        load_settings({}, tmp_path / "serve.yaml")
    assert "hush" not in str(refusal.value)


def test_a_variable_holds_several_keys_which_are_never_printed(monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "red:hush1, red:hush2,hush3")
    settings = load_settings({"model": "m", "host": "0.0.0.0", "allow_plaintext": True})
    assert list(map(split_key, settings.api_key)) == [("red", "hush1"), ("red", "hush2"), ("default", "hush3")]
    assert "hush" not in repr(settings)


def test_a_certificate_opens_a_host_to_other_machines_and_may_lie_under_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = load_settings({"model": "m", "host": "0.0.0.0", "api_key": "k", "tls_cert": "~/node.pem"})
    assert settings.tls_cert == tmp_path / "node.pem"


def test_a_variable_is_named_only_when_its_keys_are_used(monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "one")
    monkeypatch.setenv("KVRELAY_OPERATOR_KEY", "two")
    assert keys_from_environment({"operator_key": ["three"]}) == ["KVRELAY_API_KEY"]


def test_a_bare_off_in_a_file_turns_speculation_off(tmp_path):
    (file := tmp_path / "kvrelay.yaml").write_text("model: m\nspeculation: off\n")
    assert load_settings({}, file).speculation == "off"


@pytest.mark.parametrize(
    "stated",
    [
        "{a: 'x,y', 7: z/lr=3}",
        "['a=x,y', 7=z/lr=3]",
        "a=x,y, 7=z/lr=3",
        """['{"name": "a", "path": "x,y"}', 7=z/lr=3]""",
    ],
)
def test_adapters_are_named_in_any_form(tmp_path, monkeypatch, stated):
    (file := tmp_path / "kvrelay.yaml").write_text(f"model: m\nlora-modules: {stated}\n")
    assert load_settings({}, file).lora_modules == {"a": "x,y", "7": "z/lr=3"}
    monkeypatch.setenv("KVRELAY_LORA_MODULES", "b=one,c=two")
    assert load_settings({}, file).lora_modules == {"b": "one", "c": "two"}
