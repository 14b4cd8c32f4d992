"""How the keys of a family, a server and a request combine, and how they are read."""

import argparse
import json
import re

import pytest

from tests.support import ROOT
from vllm_dllm.decoding.defaults import DecodingDefaults
from vllm_dllm.decoding.keys import CANVAS_OPTIONS, ENGINE_OPTIONS, OPERATOR_OPTIONS
from vllm_dllm.frontend.flags import read_decoding_config
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.testing.simulator import made_up_model

FAMILY = {"decoding": "threshold", "block_length": 16, "threshold": {"threshold": 0.85}}


def resolve(server, request, bidirectional=True):
    return DecodingDefaults(made_up_model(bidirectional, False), FAMILY, server).resolve(request)


def test_a_request_overrides_the_server_which_overrides_the_family():
    assert resolve({}, {})["threshold"] == 0.85
    assert resolve({"threshold": 0.7}, {})["threshold"] == 0.7
    assert resolve({"threshold": 0.7}, {"threshold": "0.6"})["threshold"] == 0.6


def test_another_policy_inherits_only_the_engines_options():
    values = resolve(
        {"decoding": "asrd", "threshold": 0.3, "cache": "none"}, {"decoding": "threshold"}
    )
    assert (values["threshold"], values["cache"]) == (0.85, "none")


@pytest.mark.parametrize("value", [True, 1, "1", "TRUE", 1.0])
def test_a_flag_takes_every_usual_spelling(value):
    assert resolve({}, {"decoding": "asrd", "final_check": value})["final_check"] is True


@pytest.mark.parametrize(
    ("server", "request_keys", "complaint"),
    [
        ({}, {"threshold": True}, "threshold must be a number in"),
        ({}, {"threshold": None}, "threshold must be"),
        ({}, {"threshold": 10**400}, "threshold must be"),
        ({}, {"factor": 1e-60}, r"factor must be a number in \(0"),
        ({}, {"block_length": 0}, "block_length must be an integer from 1 to 1024, or whole"),
        ({}, {"sub_block": 5}, "sub_block must divide block_length, which is 16"),
        ({"policies": "fixed, DICO"}, {"decoding": "asrd"}, "allow .*'asrd'.*: fixed, dico"),
        ({"policies": ["fixed"], "decoding": "asrd"}, {}, "Valid policies: fixed"),
        ({"policies": []}, {}, "policies must be a list of policies"),
    ],
)
def test_an_error_names_what_is_valid(server, request_keys, complaint):
    with pytest.raises(ValueError, match=complaint):
        resolve(server, request_keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_preset_reads_however_it_was_saved(tmp_path, encoding):
    (preset := tmp_path / "preset.json").write_text('{"version": "1",\r\n"window": 3}', encoding)
    assert (
        read_decoding_config(str(preset)) == read_decoding_config('{"window": 3}') == {"window": 3}
    )


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [("absent.json", "No such file"), ("{window: 2}", "column 2"), ('{"version": 2}', "version 2")],
)
def test_a_bad_preset_names_the_cause(argument, complaint):
    with pytest.raises(argparse.ArgumentTypeError, match=complaint):
        read_decoding_config(argument)


@pytest.mark.parametrize("key", ["version", "Version", " VERSION"])
def test_a_presets_version_may_be_in_any_case(key):
    assert read_decoding_config(json.dumps({key: 1, "Window": 3})) == {"window": 3}


def aliased(server, alias, bidirectional=True):
    server = {**server, "aliases": {"mine": alias}}
    return DecodingDefaults(made_up_model(bidirectional, False), FAMILY, server).aliases["mine"]


def test_a_request_overrides_its_alias_which_overrides_the_server():
    server = {"decoding": "asrd", "window": 3, "probe": 1, "cache": "none", "max_rows": 10}
    same = aliased(server, {"Window": 4, "max_rows": 20})
    assert {"window": 4, "probe": 1, "cache": "none"}.items() <= same.resolve({}).items()
    assert same.resolve({"window": 5})["window"] == 5 and same.operator["max_rows"] == 20
    other = aliased(server, {"decoding": "threshold", "canvas": 64})
    assert {"threshold": 0.85, "cache": "none", "canvas": 64}.items() <= other.resolve({}).items()
    assert {"window": 3, "canvas": 64}.items() <= other.resolve({"decoding": "asrd"}).items()
    assert other.operator["max_rows"] == 10
    assert aliased(server, {"policies": ["dico"]}).resolve({})["decoding"] == "dico"


@pytest.mark.parametrize("key", OPERATOR_OPTIONS)
def test_a_request_cannot_set_an_operators_key(key):
    with pytest.raises(ValueError, match=f"Unknown option '{key}'"):
        aliased({}, {"max_rows": 5}).resolve({key: 10})


@pytest.mark.parametrize(
    ("alias", "complaint"),
    [
        ({"decoding": "best"}, "Unknown decoding"),
        ({"treshold": 0.5}, "Unknown option 'treshold'"),
        ({"max_rows": 0}, "max_rows must be"),
        ({"block_length": 8}, "block_length must be 16"),
        ({"trace": True}, "trace can be set only for the whole server"),
        ({"application_keys": ["Window"]}, "application_keys must be a list of names that no"),
    ],
)
def test_a_bad_alias_is_named(alias, complaint):
    with pytest.raises(ValueError, match=f"Alias 'mine': {complaint}"):
        aliased({}, alias, bidirectional=False)


def test_an_alias_reads_a_preset_beside_the_file_that_names_it(tmp_path):
    (tmp_path / "tuned.json").write_text('{"Version": 1, "decoding": "dico"}', "utf-8-sig")
    (server := tmp_path / "server.json").write_text('{"Aliases": {"Tuned": "tuned.json"}}')
    assert read_decoding_config(str(server)) == {"aliases": {"Tuned": {"decoding": "dico"}}}
    for value, complaint in (("absent.json", "No such file"), (3, "decoding keys or a preset")):
        with pytest.raises(argparse.ArgumentTypeError, match=f"Alias 'bad': .*{complaint}"):
            read_decoding_config(json.dumps({"aliases": {"bad": value}}))


@pytest.mark.parametrize(
    "preset",
    [
        '{"api_keys": ["secret"]}',
        '{"aliases": {"a": {"api_keys": ["top secret"]}}}',
        '{"aliases": {"a": {"API_Keys": [["secret"]]}}}',
        '{"aliases": {"a": {"api_keys": []}}}',
        '{"aliases": {"a": {"api_keys": ["secret"]},}}',
    ],
)
def test_a_misplaced_or_unusable_key_is_refused_and_not_shown(preset):
    with pytest.raises(argparse.ArgumentTypeError, match="api_keys") as refusal:
        read_decoding_config(preset)
    assert "secret" not in str(refusal.value)


def test_the_docs_give_every_option_with_its_default():
    docs = ROOT / "docs"
    shared = (docs / "policies.md").read_text() + (docs / "tenants.md").read_text()
    for name in (*ENGINE_OPTIONS, *CANVAS_OPTIONS, *OPERATOR_OPTIONS):
        assert f"| `{name}` |" in shared
    for policy, policy_class in BUILT_IN.items():
        own = re.search(rf"^## {policy}$.*?(?=^## )", shared, re.I | re.M | re.S)
        text = (own[0] if own else "") + shared
        for name, option in policy_class.options.items():
            default = f"{option.default:g}" if type(option.default) is float else option.default
            stated = re.search(rf"^\| `{name}` \| `?([\w.-]+)", text, re.MULTILINE)
            assert stated and stated[1] == str(default).lower(), (policy, name)
