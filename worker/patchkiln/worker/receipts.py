"""Pack the receipts of the repositories where jobs have landed, so that their refs stay few."""

from contextlib import closing
from pathlib import Path

import structlog

from patchkiln.config.operator import OperatorConfig, match_entry
from patchkiln.errors import PatchkilnError
from patchkiln.pipeline.repositories import Repositories
from patchkiln.queue.feed import FeedReader

log = structlog.get_logger()


def pack_receipts(operator: OperatorConfig, feed: FeedReader, data_dir: Path) -> None:
    """Every worker does this. One that finds the work done has fetched the result, so that its jobs need not."""
    for name in {notice.repo for notice in feed.new_notices() if notice.status == "committed"}:
        if not match_entry(name, operator.repos):
            continue
        try:
            with closing(Repositories(data_dir)) as repositories, repositories.open(operator.repo(name)) as repository:
                repository.pack_receipts()
        except PatchkilnError as error:
            log.warning("receipts were not packed", repo=name, error=str(error))
