"""One rank under DDP with its defaults, in which the buckets are a second copy of the gradients."""

from typing import TYPE_CHECKING

from oomdoc.fixes.fix import Fix
from oomdoc.system.errors import UsageError

if TYPE_CHECKING:
    from oomdoc.jobs.model.placing import PlacedModel


class Replication(Fix):
    option = "ddp"
    intrusiveness = 90

    def after_placing(self, setup: "PlacedModel") -> None:
        import torch
        from torch.nn.parallel import DistributedDataParallel

        from oomdoc.compat.distributed import join_fake_group

        def keep(_: object, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
            if setup.recorder:
                setup.recorder.label_bucket(bucket.buffer())
            done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        if setup.plan.has_lazy_layers:
            raise UsageError("--ddp needs every weight to exist. Replace the lazy layers with sized ones.")
        if not setup.options.inference:
            join_fake_group(setup.options.ddp or 1)
            replica = DistributedDataParallel(
                setup.whole_step(), find_unused_parameters=setup.plan.has_unused_parameters
            )
            replica.register_comm_hook(None, keep)
            setup.call = replica
