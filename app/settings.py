"""Configuration, from `QUANTKILN_*` environment variables."""

import json
import re
import tempfile
from functools import partial
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from app.core.errors import QuantkilnError

PREFIX = "QUANTKILN_"


def _split(value: Any, separator: str = "[:,]") -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    return [part.strip() for part in re.split(separator, value) if part.strip()]


Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Networks = Annotated[list[IPv4Network | IPv6Network], NoDecode, BeforeValidator(partial(_split, separator=","))]
Waits = Annotated[list[Annotated[float, Field(ge=0, le=30 * 86_400)]], NoDecode, BeforeValidator(_split)]
Paths = Annotated[list[Path], NoDecode, BeforeValidator(_split)]
Days = Annotated[float, Field(gt=0, le=36_500)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True, validate_by_name=True)

    home: Path = Path("~/.quantkiln")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    storage_url: str | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"
    log_format: Annotated[Literal["text", "json"], BeforeValidator(str.lower)] = "text"

    local_roots: Paths = []
    trusted_models: Names = []
    hf_token: SecretStr | None = Field(default=None, validation_alias="HF_TOKEN")
    max_upload_bytes: ByteSize = ByteSize(512 * 2**20)

    reads_per_minute: int = Field(default=12_000, ge=0)
    writes_per_minute: int = Field(default=1_200, ge=0)

    keep_artifacts_days: Days | None = None
    keep_models_days: Days = 30
    max_models_bytes: ByteSize | None = None
    keep_scratch_days: Days = 3

    lease_seconds: float = Field(default=60, ge=1)
    max_attempts: int = Field(default=3, ge=1)
    retry_seconds: float = Field(default=15, ge=0)

    build_triggers: bool = True
    webhook_allowed_networks: Networks = []
    webhook_timeout_seconds: float = Field(default=15, gt=0, le=300)
    webhook_retry_seconds: Waits = [5, 30, 300, 1_800, 7_200, 18_000, 36_000, 50_400, 72_000, 86_400]

    vllm: str | None = None
    publish_token: SecretStr | None = None
    lock_dir: Path = Field(default_factory=lambda: Path(tempfile.gettempdir(), "quantkiln-locks"))
    step_env: Names = []
    health_file: Path | None = None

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
