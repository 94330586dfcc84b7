FROM patchkiln/base
RUN apt-install redis-server && install -d -o redis -g redis /data
COPY start-redis /usr/local/bin/
RUN chmod 755 /usr/local/bin/start-redis
USER redis
CMD ["start-redis"]
