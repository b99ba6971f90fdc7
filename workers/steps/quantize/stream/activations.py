"""Hidden states between layers, one tensor a batch."""

import torch


class Activations:
    """They stay on the device when they fit there, and otherwise in pinned host memory."""

    def __init__(self, device: torch.device, on_device: bool) -> None:
        self.device = device
        self.on_device = on_device or device.type == "cpu"
        self._batches: dict[int, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __contains__(self, batch: int) -> bool:
        return batch in self._batches

    def __getitem__(self, batch: int) -> torch.Tensor:
        return self._batches[batch].to(self.device, non_blocking=True)

    def __setitem__(self, batch: int, value: torch.Tensor) -> None:
        # Only the device reads the host copy, on the stream that wrote it, so nothing has to wait.
        self._batches[batch] = value if self.on_device else value.to("cpu", non_blocking=True)

    def empty_like(self) -> "Activations":
        return Activations(self.device, self.on_device)

    def copy(self) -> "Activations":
        """Batches are replaced and never changed, so the copy shares them."""
        other = self.empty_like()
        other._batches = dict(self._batches)
        return other
