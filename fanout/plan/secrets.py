"""Keeping the values of secret-looking variables off the screen."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from fanout.plan.spec import JobSpec

MASK = "********"

_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|(KEY|TOKEN)(_|$)|(^|_)(PASS|AUTH|PAT|DSN)(_|$)", re.I
)
_URL_WITH_LOGIN = re.compile(r"://[^/@\s]+@")
# Masking "1" or "yes" wherever it occurs would make an error unreadable, and hide nothing.
_SHORTEST_IN_TEXT = 6


def looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value))


def mask_variables(variables: Mapping[str, str]) -> dict[str, str]:
    secrets = secret_values([variables])
    return {
        name: MASK if looks_secret(name, value) else mask_text(value, secrets)
        for name, value in variables.items()
    }


def secret_values(environments: Iterable[Mapping[str, str]]) -> list[str]:
    values = {value for env in environments for name, value in env.items() if looks_secret(name, value)}
    return sorted((value for value in values if len(value) >= _SHORTEST_IN_TEXT), key=len, reverse=True)


def spec_secrets(spec: JobSpec) -> list[str]:
    return secret_values([spec.env, *(host.env for host in spec.hosts)])


def mask_text(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text
