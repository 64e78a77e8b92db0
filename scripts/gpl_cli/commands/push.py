"""`gpl push`."""

from gpl.utils.sources import check_hub_id
from gpl_cli import arguments
from gpl_cli.arguments import Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    parser = arguments.add_subparser(subparsers, "push", "upload a run to the Hugging Face Hub, with a model card")
    parser.set_defaults(handler=run_command)
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("repo_id", metavar="OWNER/NAME", help="the repository, which is created if it does not exist")
    parser.add_argument("--public", action="store_true", help="make a new repository public, rather than private")
    parser.add_argument("--overwrite", action="store_true", help="commit to a repository that already has files")


def run_command(options: Options) -> CommandResult:
    """Call `push`, and return the repository's URL."""
    check_hub_id(options["repo_id"])
    with freeze_imports():
        from lerobot_policy_gpl import push

    url = push(**options)
    return CommandResult({"address": url}, f"The run is at {url}.")
