# UNBUILT: nobody has built or run this image yet. docs/vllm.md has the commands.
ARG BASE=rocm/pytorch:rocm7.14.1_ubuntu24.04_py3.12_pytorch_release_2.11.0
FROM ${BASE}

# Quark and Triton each compile a small extension on first use.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# The constraints make pip fail rather than replace the image's torch or Triton.
RUN --mount=target=/src,rw \
    python -m pip list --format=freeze | grep -iE '^(torch|(pytorch[-_])?triton([-_]rocm)?)==' > /tmp/keep.txt \
    && python -m pip install --no-cache-dir --constraint /tmp/keep.txt /src \
    && python -c "import torch; assert torch.version.hip"

EXPOSE 8000
# Inside a container, loopback is out of reach. `docker run -p` decides who can connect.
ENTRYPOINT ["fp8spec", "serve", "--host", "0.0.0.0"]
