FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY service service
COPY bridge bridge
RUN python -m venv --without-pip /opt/queue-doctor \
    && pip --python /opt/queue-doctor/bin/python install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/queue-doctor /opt/queue-doctor
ENV PATH=/opt/queue-doctor/bin:$PATH \
    QUEUE_DOCTOR_LISTEN=0.0.0.0:8642
# A new volume takes its owner from the directory that it is mounted on.
RUN install -d -o 65534 -g 65534 -m 0700 /var/lib/queue-doctor
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65534:65534
EXPOSE 8642
ENTRYPOINT ["queue-doctor"]
CMD ["serve"]
