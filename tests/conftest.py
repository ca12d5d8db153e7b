import dataclasses
import gc
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import compiler
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

# Commands, here and in child processes, keep out of the user's compilation cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", "")
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_device", jax.devices()[0])
jax.config.update("jax_traceback_in_locations_limit", 0)  # source lines in programs only slow their lowering
gc.set_threshold(50_000)  # tracing makes many objects that live long


def _is_known(option, value):
    try:
        jax.jit(abs, compiler_options={option: value})(1.0)
    except jax.errors.JaxRuntimeError:  # XLA's options come and go between versions
        return False
    return True


QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
QUICK = {option: value for option, value in QUICK.items() if _is_known(option, value)}


def _reusing_programs(compile_program):
    """Compiles equal programs once. JAX reuses one only for the same function, and tests make many anew."""
    compiled = {}

    def compile_once(backend, module, devices, options, host_callbacks=()):
        if host_callbacks:
            return compile_program(backend, module, devices, options, host_callbacks)
        text = module.operation.get_asm(enable_debug_info=False)
        key = hashlib.sha256(text.encode() + options.SerializeAsString()).digest(), devices
        if key not in compiled:
            compiled[key] = compile_program(backend, module, devices, options, host_callbacks)
        return compiled[key]

    return compile_once


compiler.backend_compile_and_load = _reusing_programs(compiler.backend_compile_and_load)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Makes each test repeatable, and quick to compile.

    The operating system's entropy is a stream seeded by the test's name, so no test passes or fails by
    luck. Unless the test is marked `optimised`, it and its child processes compile about five times as fast.
    """
    usual = compiler.get_compile_options

    def quick(*arguments, env_options_overrides=None, **options):
        return usual(*arguments, env_options_overrides=QUICK | (env_options_overrides or {}), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "urandom", np.random.default_rng(list(item.nodeid.encode())).bytes)
        if not item.get_closest_marker("optimised"):
            patch.setattr(compiler, "get_compile_options", quick)
            patch.setenv("XLA_FLAGS", " ".join(f"--{name}={value}".lower() for name, value in QUICK.items()))
        return (yield)


@pytest.fixture(scope="session")
def leak():
    """The identity, except that under `vmap` one lane's NaN spoils all lanes, as in some of XLA's kernels."""
    primitive = Primitive("leak")
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda _, x: [x])

    def batched(operands, axes):
        return primitive.bind(operands[0] + 0 * operands[0].sum(axes[0], keepdims=True)), axes[0]

    batching.primitive_batchers[primitive] = batched
    return primitive.bind


@pytest.fixture
def on_every_device():
    """A context in which the commands use all local devices, as they do for users."""
    return lambda: jax.default_device(None)


@pytest.fixture
def _workplace(tmp_path, monkeypatch):
    """A working folder that holds the tiny encoders and the stored samples."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "nvdp_jax" / "data", tmp_path / "work"))


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Runs a command's `main` in this process, as a shell would with these arguments."""

    def run(main, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def prepare_tfds():
    """Builds a small tensorflow-datasets set, with no download."""
    import tensorflow_datasets as tfds

    def prepare(folder, name, config, features, splits):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")
            BUILDER_CONFIGS = (tfds.core.BuilderConfig(name=config),)

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, _):
                return {split: self._generate_examples(rows) for split, rows in splits.items()}

            def _generate_examples(self, rows):
                yield from enumerate(rows)

        Builder.name = name
        # Without these two, it would look for a prepared copy on the internet.
        settings = tfds.download.DownloadConfig(try_download_gcs=False)
        with tfds.core.utils.temporary_assignment(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
            Builder(data_dir=folder, file_format="array_record").download_and_prepare(
                download_config=settings
            )

    return prepare
