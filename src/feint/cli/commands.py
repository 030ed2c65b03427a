"""The skeleton of every command: gather its options, run it, and deliver its reply."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any

import typer

from feint.cli.options import MODEL, OUTPUT, SharedOptions
from feint.cli.replies import Reply, deliver


def new_app(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def command(
    *shared: str, resumes: bool = False
) -> Callable[[Callable[..., Reply]], Callable[..., None]]:
    """Makes a function that returns a `Reply` into one that Typer can run.

    Meanwhile, whatever a model prints goes to standard error, so that it cannot spoil the JSON.

    Args:
        shared: The `SharedOptions` to offer besides those of the model and the output. With any,
            the function gets them in a `session`.
        resumes: Whether it can go on from an unfinished run.
    """
    names = (*shared, *MODEL, *OUTPUT) if shared else ()

    def decorate(function: Callable[..., Reply]) -> Callable[..., None]:
        @wraps(function)
        def run(context: typer.Context, **values: Any) -> None:
            with redirect_stdout(sys.stderr):
                if names:
                    from feint.cli.session import Session

                    options = SharedOptions(**{name: values.pop(name) for name in names})
                    values["session"] = Session(options, context, resumes)
                reply = function(**values)
            raise typer.Exit(deliver(reply))

        parameters = [
            Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context),
            *(own for own in signature(function).parameters.values() if own.name != "session"),
            *(signature(SharedOptions).parameters[name] for name in names),
        ]
        flat = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
        run.__signature__ = Signature(flat)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
        return run

    return decorate
