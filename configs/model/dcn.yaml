_target_: monolith_torch.models.DCNv2
