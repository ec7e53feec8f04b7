"""What `serve` accepts as a draft model."""

import json
import shutil

import pytest

from kvrelay.api.tokenization.draft_check import check_draft_model
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ModelError
from tests.support import tiny


@pytest.fixture
def draft(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "draft")


def edit_tokenizer(folder, edit):
    content = json.loads((folder / "tokenizer.json").read_text())
    edit(content)
    (folder / "tokenizer.json").write_text(json.dumps(content))


def test_only_an_ordinary_token_that_differs_is_refused(tiny_folder, draft):
    served = Tokenizer(tiny_folder)
    edit_tokenizer(draft, lambda content: content["added_tokens"][-1].update(content="<other>"))
    check_draft_model(draft, served)
    edit_tokenizer(draft, lambda content: content["model"]["vocab"].update(a=ord("b"), b=ord("a")))
    with pytest.raises(ModelError, match="its token 97 is 'b', and the served model's is 'a'"):
        check_draft_model(draft, served)
    (draft / "tokenizer.json").unlink()
    (draft / "tokenizer_config.json").unlink()
    check_draft_model(draft, served)
    tiny.edit_config(draft, vocab_size=5000)
    with pytest.raises(ModelError, match="it has 5000 tokens, and the served model 301"):
        check_draft_model(draft, served)


def test_either_model_on_the_general_back_end_is_refused(tiny_folder, draft):
    tiny.edit_config(draft, model_type="olmoe", architectures=["OlmoeForCausalLM"])
    with pytest.raises(ModelError, match=r"the draft model must run on the tuned back end.*olmoe"):
        check_draft_model(draft, Tokenizer(tiny_folder))
    with pytest.raises(ModelError, match="the served model must run on the tuned back end"):
        check_draft_model(tiny_folder, Tokenizer(draft))
