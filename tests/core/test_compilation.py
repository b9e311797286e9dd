import os

import jax
import jax.numpy as jnp
from jax._src.lru_cache import LRUCache

from covey.core.compilation import GPU_OPTIONS, trim_cache
from covey.core.concurrency import count_usable_cores
from processes import PythonProcess

COMPILE_SCRIPT = """
import jax
from covey.core.compilation import configure_jax

configure_jax()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
"""


def test_default_cache_is_private_directory_for_core_count(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    process = PythonProcess("-c", COMPILE_SCRIPT).wait()

    cache_directory = tmp_path / "covey" / f"jax-{count_usable_cores()}-cores"
    assert process.exit_status == 0, process.stderr
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    assert list(cache_directory.glob("*-cache"))
    assert list(cache_directory.glob("*-atime"))  # only a bounded cache writes these


def test_gpu_options_are_accepted_by_xla():
    negate = jax.jit(jnp.negative, compiler_options=GPU_OPTIONS)
    assert negate(1) == -1


def test_trim_cache_keeps_most_recently_used_entries_and_deletes_partial_write(tmp_path):
    for age in range(520):
        (tmp_path / f"f-{age}-cache").write_bytes(b"code")
        access_time_file = tmp_path / f"f-{age}-atime"
        access_time_file.write_bytes(bytes(8))
        os.utime(access_time_file, (0, 1000 - age))
    (tmp_path / "partial-cache").write_bytes(b"co")  # a killed writer leaves no access-time file
    cache = LRUCache(str(tmp_path), max_size=2**20)
    cache.get("f-519")  # makes the oldest entry the most recently used

    trim_cache(tmp_path)
    cache.put("new", b"code")

    retained_ages = [age for age in range(520) if cache.get(f"f-{age}")]
    assert retained_ages == [*range(499), 519]
    assert cache.get("partial") is None
    assert cache.get("new") == b"code"
