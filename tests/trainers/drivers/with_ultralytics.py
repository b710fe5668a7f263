"""Lets Ultralytics choose its batch size."""

import pathlib

import PIL.Image
import ultralytics

ultralytics.settings.update(sync=False)
for folder in ("images", "labels"):
    pathlib.Path("boxes", folder).mkdir(parents=True)
for number in range(16):
    PIL.Image.new("RGB", (320, 320)).save(f"boxes/images/{number}.png")
    pathlib.Path(f"boxes/labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2")
where = pathlib.Path("boxes").absolute()
pathlib.Path("boxes.yaml").write_text(f"{{path: {where}, train: images, val: images, nc: 1}}")
options = {"imgsz": 320, "batch": -1, "nbs": 1, "workers": 0, "amp": False, "plots": False}
ultralytics.YOLO("yolo11n.yaml").train(data="boxes.yaml", epochs=3, **options)
