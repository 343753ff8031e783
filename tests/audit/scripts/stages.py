"""It unfreezes a layer at one step, and counts its rows in a buffer that it only prints."""

import sys
from pathlib import Path

import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(3, 3).requires_grad_(False), torch.nn.Linear(3, 1)
        self.register_buffer("rows", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.rows += len(x)
        return self.head(self.body(x))


file, done = Path(sys.argv[2], "last.pt"), 0
torch.manual_seed(0)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if "--resume" in sys.argv:
    weights, done = torch.load(file)
    model.load_state_dict(weights)
    model.body.requires_grad_("fixed" in sys.argv and done >= 12)
for update in range(done + 1, 21):
    if update == 12:
        model.body.requires_grad_(True)
    (model(torch.ones(2, 3) / update) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if update % 5 == 0:
        print(model.rows.item())
        torch.save((model.state_dict(), update), file)
