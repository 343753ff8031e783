import sys
import threading

import torch
from devices.simulated import DEVICE, status
from torch import nn
from watching.jobs import apart, watched

from trainmem.records.log import read_record


def test_an_ordinary_update_neither_reads_the_device_nor_touches_a_file(tmp_path):
    counted_threads, file_events = set(), []

    def on_audit_event(event, arguments):
        if threading.get_ident() in counted_threads and event.startswith(("open", "os.")):
            file_events.append(event)

    sys.addaudithook(on_audit_event)

    @watched(tmp_path)
    def job():
        model = nn.Sequential(nn.Linear(3, 300), nn.BatchNorm1d(300)).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
        x, losses = torch.randn(4, 3).to(DEVICE), []
        for update in range(100):
            if update == 1:
                counted_threads.add(threading.get_ident())
                status.readers.clear()
            losses.append(model(x)[0].square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        counted_threads.clear()
        assert threading.get_ident() not in status.readers
        return [loss.item() for loss in losses]

    assert apart(job) == [row["loss"] for row in read_record(tmp_path / "record").rows]
    assert not file_events


def test_an_average_is_only_sampled(tmp_path):
    @watched(tmp_path)
    def job():
        model = nn.Linear(1000, 1000).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        in_a_dict = {name: value.clone() for name, value in model.state_dict().items()}
        flat = torch.cat([value.flatten() for value in in_a_dict.values()])
        before = status.bytes_read
        for _ in range(3):
            model(torch.ones(1000).to(DEVICE)).sum().backward()
            optimizer.step()
            optimizer.state_dict()
        return status.bytes_read - before, flat.nbytes

    read, size = apart(job)
    assert 0 < read < size / 4
