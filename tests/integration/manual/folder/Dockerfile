FROM nvidia/cuda:12.4.1-runtime-ubuntu22.04
RUN pip install torch==2.5.1
