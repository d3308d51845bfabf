"""A linear plant with a measured disturbance: room' = 0.8 room + 0.5 power + 0.2 outside."""

import csv

import numpy as np

ROOM = {"observation": "Room (K)", "action": "Power (kW)", "disturbance": "Outside (K)"}


def heated(room, power, outside, gain=0.5, load=0.0):
    """[N, H, 1]: the readings that follow `room` [N, 1] under inputs [N, H, 1]."""
    pushes = np.swapaxes(gain * power + 0.2 * outside + load, 0, 1)
    return np.stack([room := 0.8 * room + push for push in pushes], 1)


def write_room(path, rows=600, *, noise=0.0, thermostat=False, names=None):
    """The inputs are uniform, with stds of 2.3 and 5.5, unless a thermostat sets the power."""
    rng, room = np.random.default_rng(0), 20.0
    with path.open("w", encoding="utf-8", newline="") as file:
        out = csv.writer(file)
        out.writerow(names or ROOM.values())
        for _ in range(rows):
            power = 4 + 0.5 * (20 - room) if thermostat else rng.uniform(0, 8)
            outside = rng.uniform(0, 19)
            out.writerow([room, power, outside])
            room = 0.8 * room + 0.5 * power + 0.2 * outside + noise * rng.normal()
    return path
