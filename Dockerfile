FROM python:3.14-slim

# EXTRAS="[gpu]" adds NVIDIA's libraries; the host supplies the driver.
ARG EXTRAS=""
COPY . /source
RUN pip install --no-cache-dir -c /source/constraints.txt "/source${EXTRAS}" \
    && rm -r /source \
    && useradd --create-home bidreplay \
    && install -d -o bidreplay /data

USER bidreplay
WORKDIR /data
ENTRYPOINT ["bidreplay"]
CMD ["--help"]
