import types

import pytest

from covey.core.credentials import REDACTED, is_credential, redact_text, redact_value, register_credentials
from covey.core.errors import InputError

CREDENTIAL_NAMES = """api_key apiKey X-Api-Key OPENAI_API_KEY api_keys token hf_token access_token password
db_password passwd secret client_secret aws_secret_access_key aws_access_key_id private_key license_key
credentials auth Authorization cookie secret_value webhook_url"""
ORDINARY_NAMES = """num_keys max_tokens key keys obs_key goal_key eos_token tokenizer token_budget secret_door
api_key_file password_length author compass monkey keyboard pass_through"""


@pytest.mark.parametrize("name", CREDENTIAL_NAMES.split())
def test_is_credential_accepts_credential_name(name):
    assert is_credential(name, "text")


@pytest.mark.parametrize("name", ORDINARY_NAMES.split())
def test_is_credential_rejects_ordinary_name(name):
    assert not is_credential(name, "text")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("password", 1234, True),
        ("secret", 7, False),
        ("auth", False, False),
        ("api_key", None, False),
        ("auth", ("user", "text"), True),
        ("wandb_key", "0a1b2c3d4e5f60718293a4b5", True),
    ],
)
def test_is_credential_depends_on_value(name, value, expected):
    assert is_credential(name, value) is expected


@pytest.mark.parametrize(
    "template",
    [
        "postgres://user:{}@host:5432/db",
        "https://{}@host/repository",
        "https://host/path?size=3&access_token={}&page=2",
        "https://host/path?key={}",
        "https://host/file?X-Amz-Signature={}",
        "Server=host;Password={};Port=1",
        "--api-key={}",
        "Bearer {}",
        '{{"api_key": "{}", "size": 3}}',
    ],
)
def test_redact_value_replaces_only_the_credential_in_text(template):
    redacted = redact_value({"servers": [{"target": template.format("hunter22")}]})

    assert redacted == {"servers": [{"target": template.format(REDACTED)}]}
    assert redact_value(redacted) == redacted


@pytest.mark.parametrize("text", ["tcp://host:5555/a@b", "ssh://git@host/a", "max_tokens=3", "key=value"])
def test_redact_value_keeps_ordinary_text(text):
    assert redact_value(text) == text


def test_registered_credential_of_an_object_is_removed_from_messages():
    register_credentials({"client": types.SimpleNamespace(api_key="k-registered", host="visible-host")})

    assert redact_text("visible-host rejected k-registered") == f"visible-host rejected {REDACTED}"
    assert str(InputError("k-registered is invalid")) == f"{REDACTED} is invalid"


def test_redact_value_covers_flag_values_and_logins():
    arguments = {"argv": ["--token", "abc", "--max-tokens", "9", "--password", "--fast"], "login": ("a", "b")}

    assert redact_value(arguments) == {
        "argv": ["--token", "<redacted>", "--max-tokens", "9", "--password", "--fast"],
        "login": "<redacted>",
    }
