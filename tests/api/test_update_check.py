"""An update that is another model is refused by name."""

import json
import shutil

import grpc
import pytest

from kvrelay import InvalidRequestError
from kvrelay.api import update_check
from kvrelay.protocol.messages import PutWeights
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1.kvrelay_pb2_grpc import ClusterServiceStub
from tests.support import tiny
from tests.support.clusters import local_cluster
from tests.support.updates import assert_serves


def editing(name, edit):
    def apply(folder):
        content = json.loads((folder / name).read_text())
        edit(content)
        (folder / name).write_text(json.dumps(content))

    return apply


def setting(name, **changes):
    return editing(name, lambda content: content.update(changes))


def writing(name, text):
    return lambda folder: (folder / name).write_text(text)


OTHER_MODELS = {
    "another tokenizer.* its token 97 is 'b', and the running one's is 'a'": editing(
        "tokenizer.json", lambda content: content["model"]["vocab"].update(a=98, b=97)
    ),
    "its token 259 is '<tool>', and the running one's is missing": setting("tokenizer_config.json", pad_token="<tool>"),
    "splits text into other tokens": setting("tokenizer.json", normalizer={"type": "Lowercase"}),
    "its eos_token is '<s>'": setting("tokenizer_config.json", eos_token="<s>"),
    "chat template renders": writing("chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}"),
    r"generation_config.json .* eos_token_id is \[5, 257\]": setting("generation_config.json", eos_token_id=[257, 5]),
    r"config.json .* eos_token_id is \[5\].* are \[257\]": setting("config.json", eos_token_id=5),
    "should be a token id": setting("generation_config.json", eos_token_id={}),
    "cannot load the tokenizer in the checkpoint": writing("tokenizer.json", "{"),
    "cannot read generation_config.json": writing("generation_config.json", "{"),
}
SAME_MODEL = [
    setting("tokenizer_config.json", padding_side="left", pad_token="</s>"),
    setting("generation_config.json", eos_token_id=[tiny.EOS], use_cache=False),
    writing("chat_template.jinja", "{# for training #}" + tiny.TEMPLATE),
    lambda folder: (folder / "tokenizer.json").unlink(),
    lambda folder: [path.unlink() for path in folder.iterdir() if path.suffix != ".safetensors"],
]


def record_uploads(worker):
    """Return a buffer that gets every byte of weights that a gateway uploads to this worker from now on."""
    received, handle = bytearray(), worker.weight_loader.handle

    def recorded(command):
        if isinstance(command, PutWeights):
            received.extend(command.chunk.data)
        return handle(command)

    worker.weight_loader.handle = recorded
    return received


async def test_another_tokenizer_template_or_end_token_is_refused_before_any_weights_are_sent(
    tiny_folder, later, tmp_path
):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        received = record_uploads(cluster.workers["decode-0"])
        for number, (problem, change) in enumerate(OTHER_MODELS.items()):
            change(folder := shutil.copytree(later[0], tmp_path / str(number)))
            with pytest.raises(InvalidRequestError, match=f"^weights: .*{problem}"):
                await cluster.client.update_weights(folder)
        assert not received
        await assert_serves(cluster.client, tiny_folder)
        update = await cluster.client.update_weights(later[0])
        assert len(received) == update.size_bytes


async def test_the_same_model_is_accepted_however_a_trainer_saved_it(tiny_folder, later, tmp_path):
    folder = shutil.copytree(later[0], tmp_path / "checkpoint")
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        for change in SAME_MODEL:
            change(folder)
            await cluster.client.update_weights(folder)
        await assert_serves(cluster.client, later[0])


async def test_model_files_are_bounded_in_name_and_size(tiny_folder, monkeypatch):
    monkeypatch.setattr(update_check, "MAX_MODEL_FILE_BYTES", 1 << 20)
    async with local_cluster(tiny_folder, prefill=0) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        for name, problem in (("../tokenizer.json", "is not one of"), ("tokenizer.json", "limit of 1 MiB")):
            piece = pb.UpdateWeightsRequest(model_file=name, model_file_data=bytes(2 << 20), last=True)
            with pytest.raises(grpc.RpcError, match=problem):
                await ClusterServiceStub(channel).UpdateWeights(iter([piece]))
