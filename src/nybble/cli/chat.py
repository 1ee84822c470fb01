"""Talk with a language model. Each line of input is a turn, and Ctrl-C ends an answer."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nybble.cli import arguments as shared
from nybble.cli import generate
from nybble.errors import ModelError
from nybble.generation.answers import PromptTooLong, stream
from nybble.generation.cache import Cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generate.add_model(parser, max_new_tokens=1024)
    parser.add_argument("--system", metavar="TEXT", help="the system message")


def _turns() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if line := input().strip():
                yield line


def _answer(answer_to: Callable[..., Any], messages: list[dict[str, str]]) -> Any:
    """Drop the oldest turns, until the rest leave room for an answer."""
    first = messages[0]["role"] == "system"
    while len(messages) > first + 1:
        with contextlib.suppress(PromptTooLong):
            return answer_to(messages)
        shared.notify("the chat has outgrown the model's context, so its oldest turn is forgotten")
        del messages[first : first + 2]
    return answer_to(messages)


def run(arguments: argparse.Namespace) -> int:
    options = generate.sampling(arguments) | {"max_new_tokens": arguments.max_new_tokens}
    model, tokenizer, _ = generate.load_model(arguments)
    if tokenizer is None or tokenizer.chat_template is None:
        raise ModelError(f"{arguments.model} has no chat template; use `nybble generate`")
    options |= {"cache": Cache(arguments.int8_cache), "on_notice": functools.cache(shared.notify)}
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    for turn in _turns():
        messages.append({"role": "user", "content": turn})
        answer_to = functools.partial(stream, model, tokenizer, **options)
        pieces, answer = _answer(answer_to, messages), ""
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(pieces):
            for piece in pieces:
                answer += piece.text
                print(piece.text, end="", flush=True)
        print(flush=True)
        messages.append({"role": "assistant", "content": answer})
    return 0
