"""vLLM's own argument parsers and request models."""

import contextlib
import copy
import functools
import io
import sys
import types

from pydantic import BaseModel
from vllm.utils.argparse_utils import FlexibleArgumentParser


@functools.cache
def _subcommand(name):
    if name == "serve":
        from vllm.entrypoints.cli.serve import ServeSubcommand as Subcommand
    else:
        from vllm.entrypoints.cli.benchmark.main import BenchmarkSubcommand as Subcommand
    subcommand, parser = Subcommand(), FlexibleArgumentParser()
    sys.argv[1:] = [name]  # vLLM 0.35 builds the parsers of `bench` only when it finds that word here.
    subcommand.subparser_init(parser.add_subparsers(dest="subparser"))
    return subcommand, parser


def parse(words):
    subcommand, parser = _subcommand(words[0])
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            arguments = parser.parse_args(words)
    except SystemExit:
        raise ValueError(complaint.getvalue().strip().splitlines()[-1]) from None
    subcommand.validate(arguments)
    return arguments


def check_command(answer, words):
    arguments = parse(words)
    # argparse accepts any unambiguous beginning of a flag, which would hide one that has been renamed.
    parser = _subcommand(words[0])[1]
    for word in words[: 1 if words[0] == "serve" else 2]:
        parser = parser._subparsers._group_actions[0].choices[word]
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        if flag not in parser._option_string_actions:
            raise ValueError(f"{flag} is not the full name of a flag.")
        if getattr(parser._option_string_actions[flag], "deprecated", False):
            raise ValueError(f"{flag} is deprecated.")
    if words[0] == "serve":
        _check_serve(arguments)


def _check_serve(arguments):
    from vllm.config import LoadConfig
    from vllm.entrypoints.common.cli_args import validate_api_server_args
    from vllm.model_executor.model_loader import get_model_loader

    # vLLM copies this name into place only when it configures the engine, which needs a model.
    arguments.structured_outputs_config = types.SimpleNamespace(reasoning_parser=arguments.reasoning_parser)
    validate_api_server_args(arguments)
    get_model_loader(LoadConfig(model_loader_extra_config=arguments.model_loader_extra_config))


def check_request(answer, route, body):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    model = {"/v1/completions": CompletionRequest, "/v1/chat/completions": ChatCompletionRequest}[route]
    request = model.model_validate(copy.deepcopy(body))
    if ignored := list(_ignored(body, request, "")):
        raise ValueError(f"vLLM ignores {', '.join(ignored)}.")
    request.to_sampling_params(request.max_tokens or 16, {})


def _ignored(sent, parsed, path):
    """vLLM's models keep a field that they do not know as an extra, and its typed dictionaries drop it."""
    if isinstance(sent, dict):
        if isinstance(parsed, BaseModel):
            parsed = {field.alias or name: getattr(parsed, name) for name, field in type(parsed).model_fields.items()}
        for key, value in sent.items():
            yield from _ignored(value, parsed[key], f"{path}{key}.") if key in parsed else [f"{path}{key}"]
    elif isinstance(sent, list):
        for value, parsed_value in zip(sent, parsed, strict=True):
            yield from _ignored(value, parsed_value, path)
