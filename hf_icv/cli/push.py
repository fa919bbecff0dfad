"""`hf-icv push`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hf_icv.cli import options as o


def push(
    folder: Annotated[Path, Argument(metavar="DIR", exists=True, file_okay=False, help="A saved adapter or probe.")],
    repo: Annotated[str, Argument(help="The Hub repo, such as me/cheerful. It is created if need be.")],
    *,
    private: Annotated[bool, Option("--private", help="Make a new repo private.")] = False,
    revision: Annotated[str | None, Option(help="The branch to commit to.")] = None,
    commit_message: Annotated[str | None, Option(help="The commit's summary.")] = None,
    create_pr: Annotated[bool, Option("--create-pr", help="Open a pull request.")] = False,
    base_model: Annotated[
        str | None, Option(metavar="ID", help="The Hub id of a base model that was loaded from a folder.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Upload an adapter or a probe with its card. Log in first with `hf auth login`, or set HF_TOKEN.

    Example: hf-icv push cheerful me/cheerful
    """
    from hf_icv.adapter.storage import push_folder
    from hf_icv.cli.output import show, show_json

    commit = push_folder(
        folder,
        repo,
        private=private or None,
        revision=revision,
        commit_message=commit_message,
        create_pr=create_pr,
        base_model=base_model,
    )
    assert commit is not None
    if as_json:
        show_json({"commit": commit.oid, "url": commit.commit_url, "pull_request": commit.pr_url})
    else:
        show(commit.pr_url or commit.commit_url)
