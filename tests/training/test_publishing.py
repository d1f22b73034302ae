"""Publishing, through the real `huggingface_hub`."""

from contextlib import closing

import pytest
from huggingface_hub import ModelCard, constants

from machines.launchers import credentials
from tests.support.chat_service import ChatService
from tests.support.chatting import item
from tests.support.repositories import TOKEN, Repositories
from tests.support.stand_in import StandIn
from tests.support.teaching import add_endpoint
from training.exports import making
from training.models import Round


@pytest.fixture
def site(owner, monkeypatch):
    with closing(Repositories()) as site:
        monkeypatch.setattr(constants, "ENDPOINT", site.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        credentials.store(owner.user.pk, "huggingface", {"token": TOKEN})
        yield site


@pytest.fixture
def box(owner):
    return StandIn(owner)


def trained(owner, box, **how):
    round = owner.train(**how)
    box.work()
    making.ensure(Round.objects.get(pk=round.pk), "q8_0")
    box.work()
    return round


def publish(owner, round, **how):
    return owner.api("POST", f"rounds/{round.pk}/publications", {"repository": "hf:acme/colours"} | how)


def test_it_is_private_and_its_card_names_the_base_model_and_the_teacher(owner, box, site):
    with closing(ChatService()) as teacher:
        add_endpoint(owner, teacher)
        prompts = owner.dataset(
            "\n".join(map(item, range(20))).encode(), "prompts.txt", mapping={"prompts": True}
        )
        round = trained(owner, box, datasets=[prompts["id"]], teacher="endpoint:big")
    Round.objects.update(student="acme/small")
    found, files = publish(owner, round), site.files["acme/colours"]
    assert (found["state"], site.private) == ("done", {"acme/colours": True}) and set(found["files"]) == set(
        files
    )
    assert {"adapter_config.json", "adapter_model.safetensors"} <= files.keys()
    assert [each[:4] for name, each in files.items() if name.endswith(".gguf")] == [b"GGUF"]
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("acme/small", "peft")
    assert "A teacher, endpoint:big (large), made the labels of 20 rows" in card.text


def test_after_a_failure_only_what_is_missing_is_sent(owner, box, site):
    round, site.refused_put = trained(owner, box), 2
    assert publish(owner, round)["state"] == "failed" and not site.files["acme/colours"]
    assert publish(owner, round)["state"] == "done" and len(site.puts) == 3 and len(site.blobs) == 2


def test_a_later_round_replaces_what_the_hub_put_there_and_nothing_else(owner, box, site):
    publish(owner, trained(owner, box))
    site.files["acme/colours"]["LICENSE"] = b"theirs"
    later = publish(owner, trained(owner, box), public=True)
    assert (
        set(site.files["acme/colours"]) == {"LICENSE", *later["files"]} and not site.private["acme/colours"]
    )


def test_nothing_goes_to_a_public_repository_unasked_and_no_token_is_repeated(owner, box, site):
    round, site.private["acme/colours"] = trained(owner, box), False
    assert "is public" in publish(owner, round)["reason"] and not site.puts
    credentials.store(owner.user.pk, "huggingface", {"token": "hf_reader"})
    reason = publish(owner, round)["reason"]
    assert "cannot write" in reason and "hf_reader" not in reason
    path = f"rounds/{round.pk}/publications"
    assert "OWNER/NAME" in owner.refusal("POST", path, {"repository": "hf:../../x"})
    credentials.forget(owner.user.pk, "huggingface")
    assert "no Hugging Face credentials" in owner.refusal("POST", path, {"repository": "acme/x"})
