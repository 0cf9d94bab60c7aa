_target_: monolith_torch.models.TwoTower
