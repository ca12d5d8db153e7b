"""The `nvdp` command."""

from _dp_io import cli
from nvdp_jax._commands import receiving, releasing, training

app = cli.new_app("Share texts, speech or vectors under noise, with local differential privacy for each row.")

for command in (
    training.preview,
    training.train,
    training.evaluate,
    releasing.release,
    receiving.predict,
    receiving.count,
    receiving.fit,
    receiving.classify,
):
    app.command()(command)


def main() -> None:
    cli.run(app)
