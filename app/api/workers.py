"""Workers."""

from fastapi import APIRouter

from app.api.dependencies import After, Limit, Reader, ServiceDep
from app.services.paging import Page
from app.services.views import Worker, worker_view
from app.services.workers import live_workers

router = APIRouter(tags=["workers"])


@router.get("/workers")
def list_workers(_: Reader, service: ServiceDep, after: After = None, limit: Limit = 100) -> Page[Worker]:
    """The workers that are alive, oldest first."""
    with service.db.read() as session:
        workers = [worker for worker in live_workers(session) if worker.id > (after or "")]
    return Page(data=[worker_view(worker) for worker in workers[:limit]], has_more=len(workers) > limit)
