import pytest
import tensorflow as tf

from tests.helpers import python
from tfwm.execution import program_cache


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Acts as a new process does, and returns the folder in memory that XLA would be given."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TF_XLA_FLAGS", raising=False)
    monkeypatch.setattr(program_cache.atexit, "register", lambda function: None)

    def start(name):
        folder = f"ram://{tmp_path.name}-{name}"
        monkeypatch.setattr(program_cache, "_IN_MEMORY", folder)
        program_cache._open.cache_clear()
        program_cache._open()
        return folder

    yield start
    program_cache._open.cache_clear()


def compile_in(folder, *names):
    for name in names:
        tf.io.write_file(f"{folder}/{name}.pb", name * 100)
    program_cache.publish()


def test_only_whole_programs_come_back(start, tmp_path):
    compile_in(start("first"), "a", "b")
    next(tmp_path.glob("tfwm/*/*-b.pb")).write_text("b" * 99)
    assert tf.io.gfile.listdir(second := start("second")) == ["a.pb"]
    assert tf.io.read_file(f"{second}/a.pb") == b"a" * 100


def test_the_cache_keeps_within_its_size(start, tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "_KEPT_BYTES", 250)
    compile_in(start("first"), "a", "b", "c")
    assert len(list(tmp_path.glob("tfwm/*/*"))) == 2


def test_a_host_that_lists_no_cpu_features_has_a_cache_too(start, tmp_path, monkeypatch):
    def missing(path):
        raise FileNotFoundError(path)

    linux = program_cache._machine()
    monkeypatch.setattr(program_cache.Path, "read_text", missing)
    compile_in(start("first"), "a")
    assert tf.io.gfile.listdir(start("second")) == ["a.pb"]
    assert program_cache._machine() != linux


def test_a_folder_that_cannot_be_made_stops_nothing(start, tmp_path):
    (tmp_path / "tfwm").write_text("mine")
    compile_in(start("first"), "a")
    assert not tf.io.gfile.listdir(start("second"))


@pytest.mark.slow
def test_xla_goes_on_when_the_disks_fill_and_reuses_what_was_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """if True:
        import resource, sys, tensorflow as tf
        from tfwm.execution import program_cache
        with program_cache.caching_programs():
            x = tf.ones(3)
        print(len(tf.io.gfile.listdir(program_cache._IN_MEMORY)))
        resource.setrlimit(resource.RLIMIT_FSIZE, [int(sys.argv[1])] * 2)
        print(int(tf.function(tf.reduce_sum, jit_compile=True, autograph=False)(x)))
        print(len(tf.io.gfile.listdir(program_cache._IN_MEMORY)))
    """
    outputs = [python("-c", script, limit).split() for limit in (0, 2**30, 2**30)]
    assert outputs == [["0", "3", "1"], ["0", "3", "1"], ["1", "3", "1"]]
