"use strict";
addEventListener("DOMContentLoaded", () => {
  // Link each image to its full-size file.
  for (const image of document.querySelectorAll("article img:not(a img)")) {
    const link = Object.assign(document.createElement("a"), { href: image.src, title: "Open at full size" });
    image.replaceWith(link);
    link.append(image);
  }

  // Mark tables and formulas that overflow, for the scroll hint in style.css.
  const observer = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      const overflows = target.scrollWidth > target.clientWidth + 1;
      requestAnimationFrame(() => target.classList.toggle("overflows", overflows));
    }
  });
  document.querySelectorAll(".table-wrapper, div.math").forEach((element) => observer.observe(element));
});
