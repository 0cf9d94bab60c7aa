"""Collectives on what is in host memory, among workers whose own group may be NCCL's."""

import weakref

import torch.distributed as dist

_made: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def host_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks, in a group that takes CPU tensors and objects. All of them must call this."""
    if "cpu:" in dist.get_backend_config(group):
        return group
    if group not in _made:
        ranks = dist.get_process_group_ranks(group)
        is_part = len(ranks) < dist.get_world_size()  # and the other ranks do not come here
        _made[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=is_part)
    return _made[group]
