_target_: monolith_torch.models.DLRM
