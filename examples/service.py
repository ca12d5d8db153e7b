"""An image classifier behind HTTP, which adapts privately to the images that it is sent.

    MODEL=google/vit-base-patch16-224 uvicorn examples.service:app
    curl --data-binary @photo.jpg 'http://127.0.0.1:8000/predict?id=scan-0001'
    curl -X POST http://127.0.0.1:8000/export

It needs the `service` extra. STATE and EXPORTS name its folders, and EPSILON is what each image spends. Run
one worker, since a state folder serves one process. It has no authentication, so put it behind your own.
"""

import contextlib
import os
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

import tta_jax

MAX_BYTES = 50_000_000


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
    state, epsilon = os.environ.get("STATE", "live-state"), float(os.environ.get("EPSILON", "4"))
    with tta_jax.LiveAdapter(state, model=os.environ["MODEL"], epsilon=epsilon) as live:
        yield {"live": live}


app = FastAPI(lifespan=lifespan)


@app.post("/predict")
async def predict(request: Request, id: str) -> dict[str, Any]:
    """Classifies the image file in the request's body. A request that is sent again is learned from once."""
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MAX_BYTES:
            raise HTTPException(413, f"an image may have at most {MAX_BYTES:,} bytes")
    (prediction,) = await run_in_threadpool(request.state.live.predict, [bytes(content)], ids=[id])
    if prediction.label is None:
        raise HTTPException(422, "the body is not an image that this model can read")
    return {"id": id, "label": prediction.label, "confidence": prediction.confidence}


@app.post("/export")
def export(request: Request) -> dict[str, Any]:
    """Saves the current model in a new folder, which may be shared."""
    out = Path(os.environ.get("EXPORTS", "exports"), uuid.uuid4().hex)
    request.state.live.export(out)
    return {"out": str(out), "privacy": request.state.live.privacy}
