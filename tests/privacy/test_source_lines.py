"""No secret that a script spells reaches the lines that a page shows."""

import pytest

from trainmem.privacy import masked_source


@pytest.mark.parametrize(
    "source",
    [
        'TOKEN = "zq9"',
        'anything = "zq9"',
        'hub.login("zq9.pt")',
        'os.environ["HF_TOKEN"] = "zq9.pt"',
        'push(model, api_key=os.environ.get("zq9"))',
        'headers = {"Authorization": "Bearer zq9"}',
        'torch.save(state, "s3://me:zq9@bucket/last.pt")',
        'torch.save(state, f"https://host/{step}?sig=zq9&name=last.pt")',
        "torch.save(state, f\"{signed('zq9')}/last.pt\")",
        'users = {"hf_zq9AbCdEfGhIjKlMnOpQr": 1}',
        'keys = ["zq9", b"zq9"]',
        "password = 4099",
        "step = 1  # it's zq9",
        'é = """\nzq9\n""" + ("zq9"  # zq9\n "zq9"); other = "#zq9"',
    ],
)
def test_a_secret_is_masked(source):
    lines = masked_source(f"{source}\nlast = 1")
    assert "zq9" not in str(lines) and "4099" not in str(lines)
    assert lines[source.count("\n") + 1 :] == ["last = 1"]


def test_what_tells_a_save_from_a_load_stays():
    lines = [
        'torch.save({"model": model.state_dict(), "step": 1000}, f"{out}/step-{step:06d}.pt")',
        'last = sorted(out.glob("*.pt"))[-1]',
        'state = torch.load(last, map_location="cpu", weights_only=False)',
        'if "rng" in state:',
        '    restore(state["rng"], state.get("ema"))',
    ]
    assert masked_source("\n".join(lines)) == lines
