"""Configuration, from `QUANTKILN_*` environment variables."""

import json
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from app.core.errors import QuantkilnError

PREFIX = "QUANTKILN_"


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    return [part.strip() for part in re.split("[:,]", value) if part.strip()]


Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Paths = Annotated[list[Path], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True, validate_by_name=True)

    home: Path = Path("~/.quantkiln")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    storage_url: str | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"

    local_roots: Paths = []
    trusted_models: Names = []
    hf_token: SecretStr | None = Field(default=None, validation_alias="HF_TOKEN")
    max_upload_bytes: ByteSize = ByteSize(512 * 2**20)

    lease_seconds: float = Field(default=60, ge=1)
    max_attempts: int = Field(default=3, ge=1)
    retry_seconds: float = Field(default=15, ge=0)

    vllm: str | None = None
    publish_token: SecretStr | None = None
    lock_dir: Path = Field(default_factory=lambda: Path(tempfile.gettempdir(), "quantkiln-locks"))
    step_env: Names = []

    url: str | None = None
    api_key: SecretStr | None = None

    @field_validator("home", "lock_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("local_roots")
    @classmethod
    def _all_absolute(cls, paths: list[Path]) -> list[Path]:
        return [path.expanduser().absolute() for path in paths]

    @property
    def database(self) -> str:
        return reveal(self.database_url) or f"sqlite:///{self.home / 'quantkiln.db'}"

    @property
    def broker(self) -> str:
        return reveal(self.broker_url) or f"sqla+sqlite:///{self.home / 'broker.db'}"

    @property
    def storage(self) -> str:
        return self.storage_url or str(self.home / "store")

    @property
    def scratch(self) -> Path:
        return self.home / "scratch"


def reveal(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first = error.errors()[0]
        message = f"{PREFIX}{str(first['loc'][0]).upper()} is not valid: {first['msg']}."
        raise QuantkilnError("invalid_setting", message, "Correct the variable, or unset it.") from None
