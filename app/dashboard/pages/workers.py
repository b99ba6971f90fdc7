"""The workers of both pools."""

from fastapi import APIRouter, Request, Response

from app.core.hardware import Stage
from app.dashboard.access import Reader, ServiceDep
from app.dashboard.rendering import render
from app.services.views import worker_view
from app.services.workers import live_workers

router = APIRouter()


@router.get("/workers")
def list_workers(_: Reader, request: Request, service: ServiceDep) -> Response:
    with service.db.read() as session:
        workers = [worker_view(worker) for worker in live_workers(session)]
    pools = {pool: [worker for worker in workers if worker.pool is pool] for pool in Stage}
    return render(request, "workers.html", pools=pools)
