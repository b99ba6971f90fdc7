"""The part of a spec that sends the checkpoint to the Hub, and the report of having done so."""

import re

from pydantic import Field, field_validator

from app.core.fields import Section

PUBLISH_TOKEN_VARIABLE = "QUANTKILN_PUBLISH_TOKEN"

_NAME = r"\w(?:[\w.-]{0,94}\w)?"


class Publish(Section):
    repo: str = Field(max_length=200, examples=["my-team/OmniCoder-9B-GPTQ-Int4"])
    """The Hub repository, as OWNER/NAME. It is created if it does not exist."""
    private: bool = True
    overwrite: bool = False
    """Replace all files of a repository that already holds some. Its history keeps them."""

    @field_validator("repo")
    @classmethod
    def _is_repository(cls, repo: str) -> str:
        if not re.fullmatch(f"{_NAME}/{_NAME}", repo, re.ASCII) or re.search(r"--|\.\.|\.git$", repo):
            raise ValueError("write it as OWNER/NAME, in letters, digits and single `-`, `_` or `.`")
        return repo
