_target_: monolith_torch.models.SASRec
