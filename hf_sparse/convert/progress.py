"""The progress bar of a conversion, which counts the dense bytes."""

import contextlib
from collections.abc import Iterator

from tqdm import tqdm

from hf_sparse.checkpoint.dense_file import Progress


@contextlib.contextmanager
def progress_bar(title: str, nbytes: int) -> Iterator[Progress]:
    with tqdm(total=nbytes, desc=title, unit="B", unit_scale=True) as bar:
        yield bar.update
