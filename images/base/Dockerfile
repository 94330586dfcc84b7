FROM patchkiln/debian:trixie

ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
COPY apt-install /usr/local/sbin/
# Some packages, such as a JDK, fail to install without the folder for manual pages.
# Time zone names such as US/Eastern are in tzdata-legacy.
RUN chmod 755 /usr/local/sbin/apt-install && mkdir -p /usr/share/man/man1 \
    && printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d && chmod 755 /usr/sbin/policy-rc.d \
    && apt-install ca-certificates git locales netbase passwd procps strace tzdata tzdata-legacy \
    && echo 'en_US.UTF-8 UTF-8' >> /etc/locale.gen && locale-gen \
    && useradd --uid 1000 --user-group --create-home --shell /bin/sh kiln
CMD ["sh"]
