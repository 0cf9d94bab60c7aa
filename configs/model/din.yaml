_target_: monolith_torch.models.DIN
