"""Talking to a model and scoring conversations, against transformers on the same folder."""

import contextlib
import io
import json
import shutil
import types
from unittest import mock

import jax
import pytest
import torch
import transformers

from jaxllama import generate as generate_command
from jaxllama.commands import generate
from jaxllama.commands.evaluate import evaluate
from jaxllama.common.errors import UserError
from jaxllama.data.settings import DataSettings
from jaxllama.kernels.cross_entropy import cross_entropy
from jaxllama.model.sampling import Sampling
from jaxllama.pretrained import inference, model_source
from jaxllama.pretrained.loaded_model import LoadedModel, Request
from jaxllama.pretrained.token_stream import TokenStream
from jaxllama.training.callbacks.samples import Sampler, Samples
from jaxllama.training.planning import footprint
from tests import support

# Its end mark is not EOS, and the model's files do not name it as a stop token.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<s>"
    "{% endgeneration %}{% else %}{{ m.content }}<s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
GREEDY = Request(12, Sampling(0), seed=0)


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    folder = shutil.copytree(base, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture(scope="module")
def model(folder):
    return LoadedModel(folder, devices=jax.devices()[:2])


@pytest.fixture(scope="module")
def theirs(folder):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def their_reply(theirs, turns, count=12):
    model, tokenizer = theirs
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = model.generate(prompt, max_new_tokens=count, suppress_tokens=[258, 259], eos_token_id=[256, 257])
    return [token for token in ids[0, prompt.shape[1] :].tolist() if token < 256]


def user(text):
    return {"role": "user", "content": text}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def scripted(monkeypatch):
    """Makes every reply these tokens, and gives the prompts' texts."""

    def reply_with(tokens):
        def draw(self, prompt, count, sampling, seed):
            asked.append(bytes(token for token in prompt if token < 256).decode())
            for token in tokens[:count]:
                if token is KeyboardInterrupt:
                    raise token
                yield token

        asked = []
        monkeypatch.setattr(TokenStream, "tokens", draw)
        return asked

    return reply_with


def test_a_conversation_is_that_of_transformers_in_one_compilation(model, theirs, monkeypatch, capsys, spelled_ids):
    said, turns = ["hi", "naïve " * 30, "你好", "and " * 40], [{"role": "system", "content": "Be brief."}]
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff" + "\r\n\n".join(said)))
    read, widths = model._stream._read, []
    monkeypatch.setattr(model._stream, "_read", lambda *given: widths.append(given[1].shape[1]) or read(*given))
    generate.converse(model, turns, GREEDY)
    for text, reply in zip(said, capsys.readouterr().out.splitlines(), strict=True):
        assert spelled_ids(reply) == their_reply(theirs, [*turns, user(text)])
        turns += [user(text), {"role": "assistant", "content": reply}]
    assert (read._cache_size(), model._stream._draw._cache_size()) == (2, 1)  # for a chunk and for a token
    assert widths.count(128) == 8  # reading each prompt from its start would take 12


def test_another_prompt_or_an_interrupt_leaves_nothing_in_the_cache(model, theirs, spelled_ids):
    def interrupt(piece):
        raise KeyboardInterrupt

    for text in ("a" * 300, "a" * 200 + "b" * 100, "a" * 111, "b"):  # the third ends with a chunk
        assert spelled_ids(model.generate(text, chat=True, max_new_tokens=12, temperature=0)) == their_reply(
            theirs, [user(text)]
        )
    with pytest.raises(KeyboardInterrupt):
        model.write(model.prompt("c" * 200, chat=True), GREEDY, interrupt)
    turns = [user("c" * 200)]
    assert spelled_ids(model.generate(turns, chat=True, max_new_tokens=12, temperature=0)) == their_reply(theirs, turns)


def test_a_reply_ends_at_the_templates_end_mark(model, monkeypatch):
    drawn = iter([*b"yo", 256, *b"more"])
    monkeypatch.setattr(model._stream, "_draw", lambda *given: next(drawn))
    assert model.write(model.prompt("hi", chat=True), GREEDY, print) == ("yo", False)


def test_a_runs_samples_are_the_replies_that_generate_gives(model, spelled_ids):
    lines, data = [], DataSettings(objective="chat")
    samples = Samples.create(1, model._sharded, model._encoder, data, ["hi"], (), seed=3)
    samples.run(types.SimpleNamespace(_weights=model._weights, step=1, _write=lines.append))
    reply = model.generate("hi", chat=True, max_new_tokens=64, temperature=0.7, top_k=40, seed=3)
    assert reply and [(line["prompt"], line["text"], line["role"]) for line in lines] == [("hi", reply, "assistant")]


@pytest.mark.slow
def test_a_prompt_that_is_read_both_ways_is_read_whole_and_anew(model):
    both_ways, ids = Sampling(0, known_ids=258, bidirectional_prompt=True), list(b"the llama hums " * 8)
    expected = Sampler(model._sharded, both_ways).continuations(model._weights, [ids], 6, seed=0)
    stream = model._stream
    forwards = list(stream.tokens(ids, 6, Sampling(0, known_ids=258), seed=0))
    assert [list(stream.tokens(ids, 6, both_ways, seed=0))] == expected != [forwards]


def test_each_character_is_shown_whole_as_soon_as_it_is_drawn(model, monkeypatch):
    events = []
    tokens = (events.append(byte) or byte for byte in b"a\xe4\xbd\xa0\xffb\xe4")
    monkeypatch.setattr(TokenStream, "tokens", lambda *given: tokens)
    assert model.write(model.prompt("hi", chat=True), GREEDY, events.append).text == "a你\ufffdb\ufffd"
    assert events == [97, "a", 0xE4, 0xBD, 0xA0, "你", 0xFF, 98, "\ufffdb", 0xE4, "\ufffd"]


@pytest.mark.parametrize(("kind", "shown"), [(Terminal, "\\x1b[2J\\r\n"), (io.StringIO, "\x1b[2J\r\n")])
def test_a_terminal_gets_control_characters_as_text_and_the_history_has_them(model, scripted, monkeypatch, kind, shown):
    asked = scripted(b"\x1b[2J\r")
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    with contextlib.redirect_stdout(kind()) as out:
        generate.converse(model, [], GREEDY)
    assert (out.getvalue(), asked[1]) == (2 * shown, "[user]a[assistant]\x1b[2J\r[user]b[assistant]")


def test_ctrl_c_in_a_reply_ends_the_line_and_the_conversation(model, scripted, monkeypatch, capsys):
    scripted([*b"yo", KeyboardInterrupt])
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    generate.converse(model, [], GREEDY)
    assert capsys.readouterr().out == "yo\n"


def test_a_turn_that_outgrows_the_context_is_refused_and_a_terminal_goes_on(model, scripted, monkeypatch, log_text):
    asked, lines = scripted(b"x" * 99), f"a\n{'b' * 30}\nc\n"
    monkeypatch.setattr(model, "context", 55)
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    with pytest.raises(UserError, match=r"has 80 tokens .* context of 55; say less"):
        generate.converse(model, [], GREEDY)
    monkeypatch.setattr("sys.stdin", Terminal(lines))
    generate.converse(model, [], GREEDY)
    assert asked[-1] == f"[user]a[assistant]{'x' * 12}[user]c[assistant]"
    assert all(
        x in log_text() for x in ("has 80 tokens", "cut at --max_new_tokens=12", "cut at the end of the model's")
    )


def test_the_command_passes_on_the_system_turn(folder, model, scripted, monkeypatch, capsys):
    asked = scripted(b"yo")
    monkeypatch.setattr(inference, "load", lambda *given: (model._sharded, model._weights))
    assert generate_command.main([f"--checkpoint={folder}", "--chat", "--system=Hum.", "--prompt=hi"]) == 0
    assert (asked, capsys.readouterr().out) == (["[system]Hum.[user]hi[assistant]"], "yo\n")


def test_a_model_with_no_form_for_chat_is_refused_before_its_weights_are_read(base, monkeypatch, capsys):
    monkeypatch.setattr(inference, "load", lambda *given: pytest.fail("the weights were read"))
    assert generate_command.main([f"--checkpoint={base}", "--chat"]) == 2
    assert "has no chat template and is not a run with data.objective=chat" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--prompt=a", "--system=b"]])
def test_flags_that_need_chat_say_so(flags, capsys):
    with pytest.raises(SystemExit):
        generate_command.main(["--checkpoint=none", *flags])
    assert "--chat" in capsys.readouterr().err.splitlines()[-1]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_evaluate_scores_each_reply_once_as_transformers_does(folder, theirs, tmp_path, log_text, monkeypatch):
    """The logits of its rows exceed one chunk here, as those of a long row do."""
    monkeypatch.setattr(footprint, "_CHUNK_BYTES", 200_000)
    monkeypatch.setattr("jaxllama.training.step.cross_entropy", loss := mock.Mock(wraps=cross_entropy))
    texts = [text[:20] for text in support.documents(28)]
    roles = ("user", "assistant") * 2
    chats = [
        [{"role": x, "content": texts[i + n]} for n, x in enumerate(roles[: 2 + i % 8 // 2])] for i in range(0, 28, 4)
    ]
    too_long = [user("a" * 300), {"role": "assistant", "content": "b"}]
    parts = (chats[:5], [*chats[5:], too_long])
    files = [write_records(tmp_path / f"{i}.jsonl", ({"messages": x} for x in part)) for i, part in enumerate(parts)]
    line = evaluate(folder, ", ".join(files), seq_len=200, devices=jax.devices()[:1])
    (model, tokenizer), total, count = theirs, 0, 0
    for chat in chats:
        found = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True, return_tensors="pt")
        ids, scored = found["input_ids"], found["assistant_masks"].bool()
        total += model(ids, labels=ids.masked_fill(~scored, -100)).loss.item() * scored.sum().item()
        count += scored.sum().item()
    assert (line["tokens"], line["loss"]) == (count, pytest.approx(total / count, rel=1e-5))
    assert loss.call_args.args[3] > 1
    assert "1 of the 3 examples" in log_text() and "--seq_len=319 fits all" in log_text()


@pytest.mark.slow
def test_a_chat_run_with_no_template_is_scored_and_prompted_as_it_was_trained(small, tmp_path):
    records = [{"prompt": f"{i}", "completion": "yo", "text": "unread"} for i in range(40)]
    chats = write_records(tmp_path / "chats.jsonl", records)
    settings = {"data__objective": "chat", "data__add_bos": True, "data__loss_on_targets_only": False}
    run = support.train(small(data__train=chats, data__seq_len=32, train__steps=1, **settings))
    line, expected = evaluate(run, f"1 0.9:1 {chats}", devices=jax.devices()[:1]), support.lines(run, "eval")[-1]
    assert (line["tokens"], line["loss"]) == (expected["tokens"], pytest.approx(expected["loss"], rel=1e-5))
    assert LoadedModel(run, devices=jax.devices()[:1]).prompt("hi", chat=True).ids == [256, *b"user:hi\nsystem:"]


@pytest.mark.parametrize(
    ("objective", "data", "chat", "mask"),
    [
        ("causal", "both.jsonl", False, []),
        ("causal", "both.jsonl", True, ["segments"]),
        ("causal", "pair.jsonl", False, ["segments"]),
        ("chat", "both.jsonl", False, ["segments"]),
        ("chat", "both.jsonl field=text", False, []),
        ("pairs", "pair.jsonl", False, ["prefix", "segments"]),
    ],
)
def test_evaluate_reads_the_runs_own_kind_first_and_chooses_a_kernel_for_it(
    folder, small, tmp_path, monkeypatch, objective, data, chat, mask
):
    def load(*given):
        raise LookupError(sorted(given[-1]))

    write_records(tmp_path / "both.jsonl", [{"instruction": "a", "output": "b", "text": "c"}])
    write_records(tmp_path / "pair.jsonl", [{"inputs": "a", "targets": "b"}])
    monkeypatch.setattr(model_source.ModelSource, "run_config", small(data__objective=objective))
    monkeypatch.setattr("jaxllama.commands.evaluate.load", load)
    with pytest.raises(LookupError) as stopped:
        evaluate(folder, f"{tmp_path}/{data}", seq_len=64, chat=chat)
    assert stopped.value.args == (mask,)


def test_evaluate_refuses_text_and_conversations_together(folder, corpus, tmp_path):
    chats = write_records(tmp_path / "chats.jsonl", [{"prompt": "hi", "completion": "yo"}])
    with pytest.raises(UserError, match=r"text in .*corpus\.jsonl and conversations in .*chats\.jsonl"):
        evaluate(folder, f"{corpus}, {chats}")
