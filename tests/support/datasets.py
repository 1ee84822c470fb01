"""A data set that runs quantized layers. Spawned workers must be able to import it."""

import torch


class Encoded(torch.utils.data.Dataset):
    def __init__(self, model, inputs, device):
        self.model, self.inputs, self.device = model, inputs, device

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        with torch.no_grad():
            return self.model.to(self.device)(self.inputs[index].to(self.device)).cpu()
