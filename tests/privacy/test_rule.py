import collections
import json
import random
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import trainmem as tm
from trainmem import privacy
from trainmem.privacy import credentials, strings
from trainmem.state.compare import difference, summary


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    for name in ("_source_files", "_spelled"):
        monkeypatch.setattr(strings, name, set())
    for name in ("_credentials", "_settings"):
        monkeypatch.setattr(credentials, name, set())
    monkeypatch.setattr(strings, "_hidden_names", {})
    strings._by_stand_in.cache_clear()
    credentials._note_process.cache_clear()
    yield
    credentials._note_process.cache_clear()


@pytest.fixture
def source(tmp_path, monkeypatch):
    def read(text):
        file = tmp_path / f"{len(text)}.py"
        file.write_text(text)
        module = types.ModuleType("script")
        module.__file__ = str(file)
        monkeypatch.setitem(sys.modules, "script", module)
        privacy.read_source(["script"])
        exec(compile(text, str(file), "exec"), vars(module))
        return module

    return read


@pytest.mark.parametrize(
    "typed",
    [
        "A=@ b=@ python t.py lr=0.1",
        "env -u HOME -i NAME=@ name=@ python t.py",
        "docker run -e name=@ image",
        "srun --export=ALL,NAME=@ t.py",
        "bash -c 'export a=@; cd x && b=@ python t.py --token @ n=1'",
        """ssh host "bash -lc 'a=@ python t.py --password=@'" """,
        "t.py --token @ --api-key=@ --hfToken @ -password @ --wandb_key @ --client-secret @",
        "t.py hub_token=@ +logger.api_key=@ --set db.password=@ --aws-access-key-id @",
        "t.py --url 'https://host/a?x=1&token=@&y=2'",
        "t.py --max-tokens 512 --tokenizer gpt2 --eos-token end --pad_token_id 0 --sort-key loss",
        "t.py --use-auth-token --resume --keep 3 --monkey see --opts 'lr=0.1 wd=0' --passes 2",
    ],
)
def test_a_command_loses_its_secrets_and_nothing_else(typed):
    secret = "s3cr3t-Value"
    masked = privacy.masked_command(shlex.split(typed.replace("@", secret)))
    assert masked == shlex.split(typed.replace("@", "***"))
    assert (secret in privacy.masked_output(f"it was {secret}.")) == ("@" not in typed)


@pytest.mark.parametrize(
    "word",
    [
        "postgres://me:@@@host/db",
        '{"lr": 1, "api_key": "@@"}',
        "Authorization: Bearer @@",
        "--header=Authorization: Bearer @@",
    ],
)
def test_secrets_inside_a_word(word):
    (_, masked) = privacy.masked_command(["t.py", word.replace("@@", "s3cr3t", 1)])
    assert "s3cr3t" not in masked + privacy.masked_output("s3cr3t")


def test_odd_secrets_are_masked_in_every_echo():
    rng = random.Random(0)
    for _ in range(200):
        secret = "zq9" + "".join(rng.choices("ab '\"\\$;=é/&%(", k=8)) + "zq9"
        inner = shlex.join([f"name={secret}", "t.py", "--token", secret])
        masked = privacy.masked_command(rng.choice([shlex.split(inner), ["sh", "-c", inner]]))
        echoes = f"{secret} {secret!r} {json.dumps(secret)}"
        assert "zq9" not in " ".join(masked) + privacy.masked_output(echoes), secret


def test_short_and_ordinary_values_leave_our_own_words_alone():
    privacy.masked_command(["N=1", "FAULT=schedule", "t.py", "--password", "optimizer"])
    assert privacy.masked_output("update 1") == "update 1"
    assert privacy.masked_data({"carriers": ["schedule", "optimizer"]}) == {
        "carriers": ["schedule", "optimizer"]
    }


def test_only_whole_literals_and_names_are_spelled(source):
    source('"""Doc \'one\'."""\n# "two"\nkept = dict(three=f"row {1}", b=\'--max-steps\')\n')
    privacy.allow(["0", "weight"])
    texts = ["one", "two", "row 1", "row", "kept", "three", "max_steps", "0.weight", "0.other"]
    assert list(filter(privacy.is_spelled, texts)) == ["kept", "three", "max_steps", "0.weight"]


def test_no_form_of_a_value_shows_its_text():
    pair = collections.namedtuple("Pair", "a b")
    for make in (
        str,
        str.encode,
        Path,
        np.str_,
        lambda text: np.array([text]),
        lambda text: {text},
        lambda text: {text: 1},
        lambda text: {(text, 1): 1},
        lambda text: collections.Counter([text]),
        lambda text: collections.deque([[text]]),
        lambda text: pair(text, 1),
        lambda text: types.SimpleNamespace(a=text),
    ):
        first, second = make("zq9 first"), make("zq9 second")
        assert "zq9" not in f"{summary(first)} {difference(first, second)}"


def test_a_stored_path_is_respelled_for_todays_source(source):
    stored = f"a[{privacy.stand_in('new')}]['gone'].{privacy.stand_in('new')}"
    source("new = 1")
    assert privacy.respelled(stored) == f"a['new'][{privacy.stand_in('gone')}].new"
    hidden = privacy.shown_name("random", after="config")
    assert privacy.respelled("config.random[0]") == f"config.{hidden}[0]"
    assert privacy.respelled("numpy.random") == "numpy.random"


def test_errors_keep_their_sense_and_lose_their_data(source):
    script = source(
        "def a(row): raise ValueError(f'bad {row}')\n"
        "def b(row): {}[row]\n"
        "def c(row): row.absent\n"
        "def d(row): raise ValueError('no rows left')\n"
    )
    texts = []
    for function in (script.a, script.b, script.c, script.d):
        with pytest.raises((ValueError, KeyError, AttributeError)) as caught:
            function("zq9 row")
        texts.append(privacy.error_text(caught.value))
    assert texts == [
        f"ValueError: {privacy.stand_in('bad zq9 row')}",
        f"KeyError: {privacy.stand_in('zq9 row')}",
        "AttributeError: 'str' object has no attribute 'absent'",
        "ValueError: no rows left",
    ]


def test_diff_shows_names_and_no_rows_or_tokens(tmp_path):
    for number, kind in enumerate(("cosine", "linear")):
        content = {
            "model": {"module.LayerNorm.lora_A.weight": torch.full((2,), float(number))},
            "args": {"schedule": kind, "password": f"zq{kind}", "name": f"ZQ_SECRET{number}"},
            "losses": {"zq has a cold. Really": number, "hf_zq8Xk2LmP0aB7cD9": torch.rand(2)},
        }
        torch.save(content, tmp_path / f"{number}.pt")
    result = tm.diff(tmp_path / "0.pt", tmp_path / "1.pt")
    text = f"{result} {result.to_dict()}"
    assert len(result.differences) == 6 and "zq" not in text.lower() and "Really" not in text
    assert "module.LayerNorm.lora_A.weight" in text and "'cosine'" in text


def test_a_recorder_keeps_settings_but_no_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "zq9-token")
    model = torch.nn.Linear(1, 1)
    settings = {"run": "first try", "hub": {"token": "zq9"}, "db": "pg://me:zq9pw@host"}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tm.Recorder(tmp_path, model, optimizer, settings=settings).log(1, note="as zq9-token")
    text = "".join(file.read_text() for file in tmp_path.iterdir())
    assert "first try" in text and "zq9" not in text
