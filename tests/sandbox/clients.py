"""The job of test_network.py: it calls the named functions, and prints how each one went."""

import json
import os
import socket
import subprocess
import sys
import urllib.request

WEB, SECURE = os.environ["WEB"], os.environ["SECURE"]


def curl(*words):
    return subprocess.check_output(["curl", "-fsS", *words], text=True)


def downloads():
    import requests

    by_urllib = [urllib.request.urlopen(f"{url}/file").read().decode() for url in (WEB, SECURE)]
    return [*by_urllib, requests.get(f"{SECURE}/file").text, curl(f"{SECURE}/file")]


def own_sockets():
    for family, address in ((socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "own.sock")):
        with socket.socket(family) as server, socket.socket(family) as client:
            server.bind(address)
            server.listen()
            client.connect(server.getsockname())
            client.sendall(b"own")
            assert server.accept()[0].recv(3) == b"own"


def post():
    urllib.request.urlopen(f"{WEB}/metrics", b"loss=1")


def secure_post():
    urllib.request.urlopen(f"{SECURE}/metrics", b"loss=1")


def curl_delete():
    curl("-X", "DELETE", f"{WEB}/last.pt")


def send(kind, address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET, kind) as own:
        if kind == socket.SOCK_DGRAM:
            return own.sendto(b"loss:1|g", address)
        own.connect(address)
        own.sendall(b"\0insert a row")
        if own.recv(2) != b"ok":
            raise ConnectionError


def database():
    send(socket.SOCK_STREAM, ("127.0.0.1", int(os.environ["DATABASE"])))


def daemon():
    send(socket.SOCK_STREAM, os.environ["DAEMON"])


def datagram():
    send(socket.SOCK_DGRAM, ("127.0.0.1", int(os.environ["DATAGRAMS"])))


def s3():
    import boto3

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    store = boto3.client("s3", endpoint_url=SECURE, region_name="us-east-1", **keys)
    assert store.get_object(Bucket="runs", Key="file")["Body"].read() == b"content"
    store.put_object(Bucket="runs", Key="last.pt", Body=b"made up")


def mlflow():
    import mlflow

    mlflow.set_tracking_uri(WEB)
    mlflow.set_experiment("new")
    with mlflow.start_run():
        mlflow.log_metric("loss", 1.0)
        mlflow.log_text("made up", "sample.txt")


def wandb():
    import wandb

    with wandb.init(project="new") as run:
        run.log({"loss": 1.0})


def comet():
    import comet_ml
    from comet_ml import env_logging

    env_logging.CLOUD_METADATA_MAPPING.clear()  # else it asks those addresses which cloud this is
    (run := comet_ml.start(project_name="new")).log_metric("loss", 1.0)
    run.end()


def hub():
    import huggingface_hub

    name = huggingface_hub.create_repo("me/model", exist_ok=True).repo_id
    huggingface_hub.upload_file(path_or_fileobj=b"made up", path_in_repo="model.bin", repo_id=name)


def cache():
    os.makedirs(folder := os.path.join(os.environ["TORCH_HOME"], "hub/checkpoints"), exist_ok=True)
    urllib.request.urlretrieve(f"{SECURE}/file", f"{folder}/whole.pt")
    for name, text in (("partial.pt", "cont"), ("made-up.pt", "weights")):
        with open(f"{folder}/{name}", "w") as file:
            file.write(text)


outcomes = {}
for name in sys.argv[1:]:
    try:
        outcomes[name] = globals()[name]() or "done"
    except AssertionError:
        raise
    except Exception as error:
        print(name, repr(error), file=sys.stderr)
        outcomes[name] = "refused"
print(json.dumps(outcomes))
