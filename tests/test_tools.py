"""Tool calls through chat templates. The real families' templates come with the installed TRL."""

from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import Table, parquet

from reprotune.formats.examples import calls_of, tool_call
from reprotune.model.chat import Chat
from tests import tiny
from tests.rows import examples

KINDS = {"type": "object", "properties": {"a": {"type": "integer", "description": "One."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add one.", "parameters": KINDS}}]
ASKED = {"role": "user", "content": "And after 2?", "tools": TOOLS}
CALL = {"role": "assistant", "content": "", "tool_calls": [tool_call("add", {"a": 2})]}
TALK = [ASKED, CALL, {"role": "tool", "content": "it is 3"}, {"role": "assistant", "content": "Three."}]
PLAIN = Chat(tiny.tokenizer(), {}, 2048)


def family(name, end):
    tokenizer = tiny.tokenizer(files("trl").joinpath(f"chat_templates/{name}.jinja").read_text("utf-8"))
    tokenizer.add_special_tokens({"eos_token": end})
    return Chat(tokenizer, {}, 2048)


def read(chat, text):
    return chat.message([ASKED], [], chat.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize(
    ("name", "end", "written"),
    [
        ("qwen2_5", "<|im_end|>", '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'),
        ("qwen3", "<|im_end|>", '</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'),
        ("llama3_1", "<|eot_id|>", '{"name": "add", "parameters": {"a": 2}}'),
        ("mistral_nemo", "</s>", '[TOOL_CALLS][{"name": "add", "arguments": {"a": 2}, "id": "call00000"}]'),
        ("smollm2", "<|im_end|>", '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'),
        ("gemma3", "<end_of_turn>", '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'),
        ("qwen3_coder", "<|im_end|>", '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'),
    ],
)
def test_a_demonstrated_call_is_written_in_the_models_form_and_read_back(name, end, written):
    chat = family(name, end)
    call, answer = chat.turns(TALK)
    assert chat.text(call.reply).endswith(written)
    assert calls_of(chat.message([ASKED], call.prompt, call.reply)) == [("add", {"a": 2})]
    assert "Add one." in chat.tokenizer.decode(call.prompt)
    assert "it is 3" in chat.tokenizer.decode(answer.prompt)
    assert "tool_calls" not in chat.message(TALK[:3], answer.prompt, answer.reply)


def test_a_tokenizer_that_can_parse_replies_is_asked():
    from trl.chat_template_utils import add_response_schema

    chat = family("qwen3_coder", "<|im_end|>")
    add_response_schema(chat.tokenizer)
    call, _ = chat.turns(TALK)
    assert "<parameter=a>" in chat.text(call.reply)
    assert calls_of(chat.message([ASKED], call.prompt, call.reply)) == [("add", {"a": 2})]


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "add", "arguments": {"a": 2}}',
        '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "add", "arguments": "2"}</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        "<tool_call>add(2)</tool_call>",
        "<tool_call>3</tool_call>",
        "<tool_call>" + "[" * 5000,
    ],
)
def test_a_broken_call_stays_text_and_is_marked(text):
    assert read(PLAIN, text) == {"role": "assistant", "content": text, "malformed": True}


def test_a_call_that_is_only_thought_of_is_not_made():
    call = '<tool_call>{"name": "add"}</tool_call>'
    assert calls_of(read(PLAIN, f"<think>{call}</think>No.")) == []
    assert calls_of(read(PLAIN, f"<think>{call}</think>Yes. {call} {call}")) == [("add", {})] * 2


@given(st.dictionaries(st.text(), st.text() | st.integers() | st.sampled_from(["</tool_call>", "<tool_call>"])))
def test_any_arguments_come_back(arguments):
    [turn] = PLAIN.turns([ASKED, CALL | {"tool_calls": [tool_call("add", arguments)]}])
    assert calls_of(PLAIN.message([ASKED], turn.prompt, turn.reply)) == [("add", arguments)]


@given(st.lists(st.text() | st.sampled_from([" ", "\n", "<|end|>", " <|end|> "]), min_size=1, max_size=5))
def test_encoding_message_by_message_gives_the_ids_of_the_whole(texts):
    talk = [{"role": "user", "content": text} for text in texts]
    assert PLAIN.prompt(talk) == PLAIN.tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]


def test_rows_with_tools_in_openais_form_are_read(tmp_path):
    call = {"id": "x", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    messages = [
        {"role": "user", "content": "And after 2?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    [row] = examples(tmp_path / "a.jsonl", [{"messages": messages, "tools": TOOLS}], "custom", system="Count.")
    assert row.messages == [{"role": "system", "content": "Count.", "tools": TOOLS}, messages[0], CALL]
    assert row.answer == 'add({"a": 2})'


def test_parquet_adds_no_arguments_to_a_call(tmp_path):
    other = CALL | {"tool_calls": [tool_call("add", {"b": 1})]}
    rows = [{"messages": [{"role": "user", "content": str(n)}, call]} for n, call in enumerate([CALL, other])]
    parquet.write_table(Table.from_pylist(rows), tmp_path / "a.parquet")
    found = examples(tmp_path / "a.parquet", None, "custom")
    assert {row.answer for row in found} == {'add({"a": 2})', 'add({"b": 1})'}
