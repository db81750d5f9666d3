import json
import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import reprotune
from reprotune import UserError
from reprotune.backends.local.sampler import LocalSampler
from reprotune.chat.defaults import without_defaults
from reprotune.chat.template import QUESTION, USER
from reprotune.chat.tokens import Chat
from reprotune.checking import check
from reprotune.evaluation.findings import weigh
from reprotune.formats.examples import read_split
from reprotune.formats.params import GateParams, PushParams
from reprotune.release.assembly import assemble
from reprotune.release.card import model_card
from reprotune.release.ollama import modelfile
from reprotune.release.push import push
from reprotune.tasks.memory_routing import MemoryRouting
from tests import tiny
from tests.hub import TOKEN

REPO, OPTIONS = "team/router", PushParams(repos=["team/router"])


@pytest.fixture(scope="module")
def scored(trained):
    return {"base": trained.evaluate(None), "sft": trained.evaluate(trained.state)}


@pytest.fixture
def release(trained, scored, tmp_path):
    def build(name="release", gate=None, **changes):
        training = {"trend": None, "causes": []}
        # The tiny model learns only the format.
        lenient = GateParams(min_score=gate, no_worse_than_constant=False, strict=False)
        findings = weigh(MemoryRouting(), scored, trained.prepared, training, lenient)
        assemble(trained.setup(**changes), trained.state, tmp_path / name, trained.prepared, findings)
        build.findings = findings
        return tmp_path / name

    return build


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_stock_libraries_and_load_give_the_evaluated_replies(release, scored):
    folder, rows = release(release={"merge": True}), scored["sft"]["test"].predictions[:6]
    expected = [row.reply for row in rows]
    for model, place in (
        (AutoPeftModelForCausalLM.from_pretrained(folder), folder),
        (AutoModelForCausalLM.from_pretrained(folder / "merged"), folder / "merged"),  # pitfall 18
    ):
        tokenizer = AutoTokenizer.from_pretrained(place)
        for row in rows:
            inputs = tokenizer.apply_chat_template(row.messages[:-1], add_generation_prompt=True, return_tensors="pt")
            reply = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            assert tokenizer.decode(reply, skip_special_tokens=True) == row.reply
    model = reprotune.load(folder)
    assert [result.reply for result in model.predict_many([row.asked for row in rows])] == expected
    assert model.predict(rows[0].asked) == MemoryRouting().parse(expected[0]) != []
    with pytest.raises(UserError, match=r"input 2: its prompt has \d+ tokens"):
        model.predict_many(["short", "long " * 3000])


def test_pitfall_2_every_use_of_a_prompt_builds_the_same_ids(release, trained, run, monkeypatch):
    model, row, seen = reprotune.load(release()), read_split(trained.prepared, "validation")[0], []
    real = LocalSampler.sample
    monkeypatch.setattr(
        LocalSampler, "sample", lambda self, asked, how: seen.append(asked[0].prompt) or real(self, asked, how)
    )
    model.predict(row.prompt[1]["content"])
    run.evaluate(trained.state)
    del seen[2:]  # the batch of hard training rows
    run.grpo(trained.state, grpo={"steps": 1})
    assert seen[:3] == [trained.setup().chat.turns(row.messages)[0].prompt] * 3


def test_pitfall_18_a_merge_that_loses_the_adapter_fails(release, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.get_delta_weight", lambda self, _: torch.zeros_like(self.weight))
    with pytest.raises(UserError, match="merged model's log-probs differ"):
        release(release={"merge": True})


def test_a_local_base_may_move_but_not_change(release, trained, tmp_path):
    folder = release()
    assert reprotune.load(folder, base=str(shutil.copytree(trained.model, tmp_path / "moved"))).predict("Hello")
    with pytest.raises(UserError, match="is not the local model"):
        reprotune.load(folder, base=str(tiny.save_model(tmp_path / "other", seed=1)))
    with pytest.raises(UserError, match="is not a release"):
        reprotune.load("models/missing")


def test_the_card_has_real_figures_and_users_text_stays_text(release, trained, scored):
    text = (release() / "README.md").read_text()
    assert f"| SFT (this model) | {scored['sft']['validation'].score:.3f} [" in text
    assert '"batch_size": 4' in text
    assert str(trained.folder) not in text
    hostile = "x\n```\n<script>1</script> [a](b) =1+1"
    params = trained.params(model={"chat_template": hostile})
    card = ModelCard(model_card(params, {"name": "team/base", "revision": hostile}, release.findings, "hash", False))
    page = MarkdownIt(options_update={"html": True}).render(card.text)
    assert card.data.base_model == "team/base"
    assert "<script" not in page
    assert "<a " not in page


def test_push_is_private_explicit_and_happens_once_per_release(release, hub, trained):
    first, second = release("first", release={"merge": True}), release("second")
    expected = files_of(first)
    (first / "notes.jsonl").write_text("not listed")
    for folder in (first, first, second):
        push(folder, REPO, OPTIONS)
    assert hub.repos[REPO] == {"private": True, "files": files_of(second)}
    push(first, REPO, OPTIONS)
    assert hub.repos[REPO]["files"] == expected
    assert len(hub.commits) == 3
    rows = [
        row.prompt[1]["content"][6:40].encode()
        for split in ("train", "validation")
        for row in read_split(trained.prepared, split)
    ]
    assert not any(row in data for row in rows for data in expected.values())
    assert reprotune.load(REPO).predict("Hello") == reprotune.load(first).predict("Hello")


def test_a_failed_upload_fails_without_the_token_and_can_be_retried(release, hub, monkeypatch):
    folder, hub.refuse_commits = release(), True
    with pytest.raises(UserError, match=r"upload to team/router failed.*Storage limit"):
        push(folder, REPO, OPTIONS)
    hub.refuse_commits = False
    monkeypatch.setenv("HF_TOKEN", "hf_mistaken")
    with pytest.raises(UserError, match="401") as caught:
        push(folder, REPO, OPTIONS)
    assert "hf_mistaken" not in str(caught.value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert push(folder, REPO, OPTIONS).startswith("Uploaded")


def test_what_must_not_go_up_does_not(release, hub):
    with pytest.raises(UserError, match=r"below gate\.min_score"):
        push(release("poor", gate=0.99), REPO, OPTIONS)
    edited = release("edited")
    (edited / "README.md").write_text("Better metrics")
    with pytest.raises(UserError, match="has changed since"):
        push(edited, REPO, OPTIONS)
    hub.add(REPO, private=False)
    with pytest.raises(UserError, match="exists and is public"):
        push(release(), REPO, OPTIONS)
    assert hub.commits == []
    assert hub.blobs == {}


def test_a_hub_model_is_pinned_to_its_commit(run, hub):
    hub.add("team/base", run.model)
    model = {"name": "team/base", "path": str(tiny.ROOT / "models/start")}
    run.sft(model=model)
    assert run.setup(model=model).verify(run.folder / "sft/best")["base"] == {
        "name": "team/base",
        "revision": hub.head("team/base"),
    }
    hub.repos["team/base"]["files"]["news.txt"] = b"main has moved"
    with pytest.raises(UserError, match=r"another base model.*pin model\.revision"):
        run.save_state(model=model)
    with pytest.raises(UserError, match=r"Cannot load model\.name team/typo"):
        run.setup(model=model | {"name": "team/typo"})


def test_check_counts_the_tokens_that_sft_takes_and_marks_them(run, hub, monkeypatch):
    output = "\n".join(check(run.params(push={"repos": [REPO]})))
    steps = run.sft().steps
    prompt, trained = (sum(row[name] for row in steps) for name in ("prompt_tokens", "trained_tokens"))
    assert f"SFT: 6 steps, {prompt:,} prompt tokens, {trained:,} trained." in output
    assert f"assistant\n[[{read_split(run.prepared, 'train')[0].answer}<|end|>]]" in output
    assert TOKEN not in output
    with pytest.raises(UserError, match="belongs to none of team"):
        list(check(run.params(push={"repos": ["other/router"]})))
    monkeypatch.setenv("HF_TOKEN", "hf_mistaken")
    with pytest.raises(UserError, match="did not accept the token"):
        list(check(run.params(push={"repos": [REPO]})))


@pytest.mark.parametrize("system_role", [True, False])
def test_a_bare_message_gives_the_trained_prompt_whatever_the_system_prompt_holds(tmp_path, system_role):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" * (not system_role)
    chat = Chat(tiny.tokenizer(refusal + tiny.CHATML + "{{ mood }}"), {"mood": "calm"}, 99)
    system = {"role": "system", "content": 'Say """ and {{ 1 }} %} \\n\n\U0001f600.'}
    sent = [system, {"role": "user", "content": f"USER: {QUESTION}"}]
    assert chat.save(tmp_path, sent)
    stock = AutoTokenizer.from_pretrained(tmp_path)
    assert stock.apply_chat_template([USER], add_generation_prompt=True, return_dict=False) == chat.prompt(sent)
    assert without_defaults(stock).chat_template == chat.tokenizer.chat_template
    template = modelfile(chat, sent).split('"""')[1]
    head, asking, between = map(json.loads, re.findall(r'\{\{ ("[^"]*") \}\}', template))
    assert "<|bos|>" + head + QUESTION + asking == chat.render(sent)
    assert between == "<|end|>\n<|start|>user\nUSER: "


def test_check_looks_for_llama_cpp_before_training(trained, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"release\.gguf needs convert_hf_to_gguf\.py"):
        next(check(trained.params(release={"gguf": "q8_0"})))
